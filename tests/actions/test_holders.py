"""holders(): names, paths, sizes and advice."""

import gc
import random

import pytest
import torch
from shells import MiB

import reclaim


def row(name, target=None):
    return next(holder for holder in reclaim.holders(target).holders if holder.name == name)


PATHS = {
    "it['a'][1]": "it = {'a': [0, block()]}",
    "it[0..2]": "it = [block() for _ in range(3)]",
    "it['x', 'y']": "it = {'x': block(5), 'y': block(4)}",
    "it.inner.data": "from types import SimpleNamespace as S\nit = S(inner=S(data=block()))",
    "it.{big, less}": "from types import SimpleNamespace as S\nit = S(less=block(), big=block(5))",
    "it.slot": "class A: __slots__ = ['slot']\nit = A()\nit.slot = block()",
    "it.table": "class it: table = block()",
    "it.__defaults__[0]": "it = lambda data=block(): 0",
    "it -> rows(): data": "def rows():\n    data = block()\n    yield\nit = rows()\nnext(it)",
    "it[0]": "it = [nn.Sequential(*[nn.Linear(512, 512) for _ in range(4)])]",
}


@pytest.mark.parametrize("path", PATHS)
def test_paths_read_like_code(book, path):
    book.run(PATHS[path])
    assert row("it").path == path


def test_an_optimizer_is_found_through_its_scheduler(book, device):
    book.run("""
        model = nn.Linear(1024, 1024, bias=False).to(DEVICE)
        scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.Adam(model.parameters()), 1)
        model(torch.ones(1, 1024, device=DEVICE)).sum().backward()
        scheduler.optimizer.step()
    """)
    held = row("scheduler")
    assert held.path.startswith("scheduler.optimizer.state") and held.advice is None
    assert (held.device, held.alone_bytes // MiB, held.shared_bytes // MiB) == (device, 8, 8)
    assert [(share.name, share.bytes) for share in held.shared_with] == [("model", 8 * MiB)]
    book.run("del model")
    assert "no variable names its model" in row("scheduler").advice


@pytest.mark.saved_tensors
@pytest.mark.parametrize(
    ("kept", "advice"),
    [("mean()", ".item()"), ("view(8, -1).mean(1)", ".tolist()"), ("exp()", "no_grad")],
)
def test_advises_on_a_kept_graph(book, device, kept, advice):
    book.run("gain = torch.ones(1, device=DEVICE, requires_grad=True)")
    book.run(f"losses = [(block() * gain).{kept} for _ in range(3)]")
    assert advice in row("losses").advice and row("losses").alone_bytes >= 12 * MiB
    assert row("losses").path == "losses[0..2] -> autograd graph"


def test_advises_on_a_slice_but_not_on_a_whole_tensor(book, device):
    book.run("first = {'cls': block()[:8]}\nwhole = block().view(4, -1)\nparts = block().chunk(8)")
    assert ".clone()" in row("first").advice
    assert row("whole").advice is None and row("parts").advice is None


def test_views_ties_and_borrowed_memory_count_once(book):
    book.run("""
        import numpy as np
        base = block(8)
        views = [base[:5], base.view(2, -1).T, base.detach()]
        views += [base.numpy(), np.from_dlpack(base[9:])]
        array = np.ones(1 << 20)
        wrapped = torch.from_numpy(array[10:])
    """)
    assert (row("views").bytes, row("views").alone_bytes) == (8 * MiB, 0)
    assert [share.name for share in row("wrapped").shared_with] == ["array"]
    assert reclaim.holders("base views array wrapped").totals[0].held_bytes == 16 * MiB


def test_a_target_shows_who_else_holds_it(book, device):
    book.run("weights = block()\nregistry = {'w': weights, 'other': block(9)}\nlone = block()")
    for target in ("weights", book["weights"]):
        found = {h.path: h.bytes for h in reclaim.holders(target).holders if h.kind == "variable"}
        assert found == {"weights": 4 * MiB, "registry['w']": 4 * MiB}


def test_bad_targets_are_explained(book):
    book.run("model = block()\ncount = 3")
    assert str(reclaim.holders("count")) == "count holds no tensors or arrays"
    with pytest.raises(NameError, match="Did you mean model"):
        reclaim.holders("Modle")
    with pytest.raises(NameError, match="object itself"):
        reclaim.holders("model.weight")


def test_names_a_threads_local_without_pinning_it(book):
    book.run("""
        import queue, threading
        orders, done = queue.Queue(), queue.Queue()
        def serve():
            table = block()
            done.put(0)
            orders.get()
            del table
            done.put(0)
            orders.get()
        threading.Thread(target=serve, name="loader", daemon=True).start()
        done.get();
    """)
    assert row("thread loader").path == "thread loader -> serve(): table"
    book.run("orders.put(0)\ndone.get();")
    assert book.alive() == 0
    book.run("orders.put(0)")


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_names_a_torchscript_module(book):
    book.run("traced = torch.jit.trace(nn.Linear(1024, 1024, bias=False), torch.ones(1024))")
    assert row("traced").alone_bytes == 4 * MiB


def test_names_a_context_variable(book):
    book.run("import contextvars\ncurrent = contextvars.ContextVar('current')")
    book.run("token = current.set(block())")
    assert row("contextvars").path == 'ContextVar("current")'
    book.run("current.reset(token)")


def test_a_class_attribute_of_a_module_is_the_modules(book, monkeypatch, tmp_path):
    (tmp_path / "zoo.py").write_text("import torch\nclass Net:\n    table = torch.ones(1 << 20)\n")
    monkeypatch.syspath_prepend(tmp_path)
    book.run("import sys, zoo\nnet = zoo.Net()")
    assert (row("zoo").path, row("zoo").alone_bytes) == ("zoo.Net.table", 4 * MiB)
    book.run("del sys.modules['zoo']")


def test_looking_runs_no_user_code(book):
    book.run("""
        calls = []
        def spy(name):
            return lambda *args, **kwargs: calls.append(name)
        names = "__getattribute__ __repr__ __hash__ __eq__ __len__ __iter__ __bool__".split()
        Meta = type("Meta", (type,), {"__getattribute__": spy("meta")})
        traps = {name: spy(name) for name in names} | {"__class__": property(spy("class"))}
        Odd = type("Odd", (), traps)
        class Loud(torch.Tensor):
            grad = property(spy("grad"))
            untyped_storage = spy("storage")
        odd, loud = Odd(), block().as_subclass(Loud)
        Loud.__torch_function__ = classmethod(spy("torch_function"))
        object.__setattr__(odd, "data", block())
        shy = Meta("Shy", (), {})()
        shy.data = block()
        gain = torch.ones(1, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: [t], spy("unpack")):
            loss = (block() * gain).sum()
        calls.clear()
    """)
    found = {holder.name for holder in reclaim.holders().holders}
    reclaim.free_all()
    assert book["calls"] == [] and found >= {"odd", "loud", "shy"}


def random_graph(rng):
    """Variables over views, ties, cycles and autograd; and the size of each storage, weakly."""
    from torch.multiprocessing.reductions import StorageWeakRef

    sizes, tensors, boxes = {}, [], [[]]

    def keep(tensor):
        sizes[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        tensors.append(tensor)
        return tensor

    keep(torch.ones(64))
    for _ in range(rng.randint(10, 40)):
        some, fresh = rng.choice(tensors), torch.ones(rng.randint(2, 99) * 4)
        match rng.randrange(8):
            case 0:
                keep(fresh.requires_grad_(rng.random() < 0.7))
            case 1:
                keep(rng.choice([some[:1], some.detach(), some.view(-1)]))
            case 2:
                keep(rng.choice([torch.exp, torch.sin, torch.neg])(some))
            case 3:
                keep(keep(some.sum(0, keepdim=True)) * rng.choice(tensors))
            case 4:
                keep(fresh.requires_grad_()).grad = keep(torch.ones_like(fresh))
            case 5:
                layer = torch.nn.Module()
                layer.weight = layer.tied = keep(torch.nn.Parameter(some.detach()))
                rng.choice(boxes).append(layer)
            case 6:
                boxes.append([some, rng.choice(boxes)])
            case 7:
                rng.choice(boxes).append({"key": (rng.choice(boxes), some)})
    return {f"v{i}": rng.choice(tensors + boxes) for i in range(rng.randint(2, 7))}, sizes


@pytest.mark.saved_tensors
def test_held_alone_is_what_deleting_the_variable_frees(book):
    graphs = [random_graph(random.Random(seed)) for seed in range(150)]
    names = [[f"g{seed}_{name}" for name in graph] for seed, (graph, _) in enumerate(graphs)]
    for renamed, (graph, _) in zip(names, graphs, strict=True):
        book.shell.push(dict(zip(renamed, graph.values(), strict=True)))
        graph.clear()
    gc.collect()

    def live_bytes():
        return [sum(n for ref, n in sizes.items() if not ref.expired()) for _, sizes in graphs]

    nonzero = 0
    while any(names):
        alone = {holder.name: holder.alone_bytes for holder in reclaim.holders().holders}
        deleted, before = [left.pop() if left else None for left in names], live_bytes()
        for name in filter(None, deleted):
            del book.shell.user_ns[name]
        gc.collect()
        freed = [was - now for was, now in zip(before, live_bytes(), strict=True)]
        assert freed == [alone.get(name, 0) for name in deleted]
        nonzero += sum(map(bool, freed))
    assert nonzero > 200
