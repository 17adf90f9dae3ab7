"""scope(): what it deletes, and what it leaves."""

import sys

import pytest

TRAINED = """
model = watch(nn.Linear(1024, 1024).to(DEVICE))
opt = torch.optim.AdamW(model.parameters())
data = torch.ones(256, 1024, device=DEVICE)
loss = model(data).square().mean()
loss.backward()
opt.step()
best = model.state_dict()
"""


def test_five_folds_in_scopes_end_where_they_began(book, device):
    book.run("scores = []")
    for _ in range(5):
        book.run(
            "with reclaim.scope() as fold:\n"
            + "".join(f"    {line}\n" for line in TRAINED.strip().splitlines())
            + "    model.own = [model]\n    scores.append(loss.detach())"
        )
        assert book.alive() == 0 and "model" not in book
    assert len(book["torch.stack(scores)"]) == 5 and "model" in str(book["fold.report"])


def test_a_scope_keeps_what_it_is_told_to_and_older_outputs(book):
    book.run("block()")
    book.run("with reclaim.scope(keep='a, b'):\n    a, b, c = block(), block(), block()")
    assert book.alive() == 3 and "c" not in book and 1 in book["Out"]


@pytest.mark.parametrize(
    ("cell", "error"),
    [
        ("with reclaim.scope():\n    score = block()\n    1 / 0", "ZeroDivisionError"),
        ("with reclaim.scope(keep=['scroe']):\n    score = block()", "NameError"),
    ],
)
def test_a_scope_that_goes_wrong_keeps_everything(book, cell, error):
    book.run(cell, raises=error)
    assert "score" in book


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="a frame keeps overwritten locals alive")
def test_a_scope_in_a_function_deletes_its_locals(book):
    book.shell.push({"alive": book.alive})
    book.run("""
        def folds():
            best = None
            for _ in range(3):
                with reclaim.scope(keep="score"):
                    model = [block()]
                    best = score = alive()
                assert (alive(), best, score) == (0, 1, 1)
        folds()
    """)


def test_a_scope_keeps_the_imports_that_its_results_need(book):
    book.run("""
        with reclaim.scope(keep="net"):
            import torch.nn.functional as F
            from torch.nn import Identity
            net = lambda: F.relu(Identity()(torch.ones(1)))
    """)
    assert book["net()"] == 1
