"""Plays random notebooks against a plain model of the user's values: no action may lose or change
one. ``VRAMRECLAIM_STEPS`` sets the length of each notebook, and ``VRAMRECLAIM_SEEDS`` their number.
"""

import os
import random

import pytest
import torch

import reclaim

SETUP = """
def tensors(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, nn.Module):
        return [t for p in value.parameters() for t in (p, p.grad) if t is not None]
    if isinstance(value, torch.optim.Optimizer):
        return [t for state in value.state.values() for t in state.values()]
    return [t for item in value if item is not value for t in tensors(item)]
def fresh(size):
    return torch.randn(size, device=DEVICE)
def train(model, opt):
    model(fresh(64)).square().mean().backward()
    opt.step()
def fail(*held):
    scratch = fresh(1 << 18)
    raise ValueError
"""
NAMES = [f"v{number}" for number in range(10)]
WEIGHTS = {
    "create": 14,
    "alias": 18,
    "train": 14,
    "display": 12,
    "fail": 4,
    "delete": 8,
    "free": 2,
    "release": 2,
    "park": 5,
    "spill": 2,
    "restore": 5,
}


class Player:
    """Variables made from one another share a family; a release may reach only its own."""

    def __init__(self, book, rng):
        self.book, self.rng = book, rng
        self.values, self.families = {}, {}

    def read(self, name):
        return [t.detach().to("cpu", copy=True) for t in self.book[f"tensors({name})"]]

    def assign(self, name, source, family=None):
        self.book.run(f"{name} = {source}")
        self.values[name], self.families[name] = self.read(name), family or object()

    def check(self):
        assert {name for name in NAMES if name in self.book} == set(self.values)
        for name, expected in self.values.items():
            found = self.read(name)
            assert len(found) == len(expected) and all(map(torch.equal, found, expected)), name

    def forget(self, name):
        del self.values[name], self.families[name]

    def create(self, _):
        name = self.rng.choice(NAMES)
        if self.rng.random() < 0.6:
            return self.assign(name, f"fresh({self.rng.choice([8, 999, 1 << 18])})")
        self.assign(name, "nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8)).to(DEVICE)")
        opt = self.rng.choice([other for other in NAMES if other != name])
        self.assign(opt, f"torch.optim.Adam({name}.parameters())", self.families[name])

    def alias(self, name):
        forms = ["{}", "[{}]", "(lambda loop: loop.append(loop) or loop)([{}])", "tensors({})"]
        forms += ["[t.detach().view(-1)[1:] for t in tensors({})]"]
        self.assign(
            self.rng.choice(NAMES), self.rng.choice(forms).format(name), self.families[name]
        )

    def train(self, name):
        family = [other for other in self.values if self.families[other] is self.families[name]]
        models = [n for n in family if self.book[f"isinstance({n}, nn.Module)"]]
        opts = [n for n in family if self.book[f"isinstance({n}, torch.optim.Optimizer)"]]
        if models and opts and self.is_home(models[0]) and self.is_home(opts[0]):
            self.book.run(f"train({models[0]}, {opts[0]})")
            self.values.update({member: self.read(member) for member in family})

    def is_home(self, name):
        found = self.book[f"tensors({name})"]
        return all(str(t.device) == self.book.device for t in found if t.dim())

    def display(self, name):
        self.book.run(self.rng.choice([name, f"[{name}, fresh(1 << 18)]"]))

    def fail(self, name):
        self.book.run(f"fail({name})", raises="ValueError")

    def delete(self, name):
        self.book.run(f"del {name}")
        self.forget(name)

    def free(self, _):
        reclaim.free_all(compact=self.rng.random() < 0.3)

    def release(self, name):
        family = self.families[name]
        report = reclaim.release(name)
        self.forget(name)
        for other in report.affected:
            assert self.families[other] is family
            self.delete(other)

    def park(self, name):
        to = "disk" if self.book.device == "cpu" else self.rng.choice(["ram", "disk"])
        reclaim.park(name, to=to)

    def spill(self, name):
        reclaim.spill(name)

    def restore(self, name):
        reclaim.restore(name)


@pytest.mark.parametrize("seed", range(int(os.environ.get("VRAMRECLAIM_SEEDS", 2))))
def test_nothing_assigned_is_lost_or_changed(book, device, seed):
    player = Player(book, rng := random.Random(seed))
    torch.manual_seed(seed)
    book.run(SETUP)
    # Printing tensors and tracebacks would take most of the time.
    book.shell.display_formatter.formatters["text/plain"].enabled = False
    book.shell.InteractiveTB.set_mode("Minimal")
    for step in rng.choices(
        list(WEIGHTS), WEIGHTS.values(), k=int(os.environ.get("VRAMRECLAIM_STEPS", 300))
    ):
        name = rng.choice(sorted(player.values)) if player.values else None
        getattr(player, step if name else "create")(name)
        if step in ("free", "release", "park", "spill", "restore"):
            player.check()
