"""scope(): what it deletes, and what it leaves."""

import subprocess
import sys
from pathlib import Path

import pytest


def test_five_folds_in_scopes_end_where_they_began(book, device):
    book.run("scores = []")
    for _ in range(5):
        book.run("""
            with reclaim.scope() as fold:
                model = watch(nn.Linear(1024, 1024).to(DEVICE))
                model.own = [model]
                opt, best = torch.optim.AdamW(model.parameters()), model.state_dict()
                (loss := model(block().view(-1, 1024)).mean()).backward()
                opt.step()
                scores.append(loss.detach())
        """)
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


def test_only_what_holds_memory_goes(book, monkeypatch):
    Path("tables.py").write_text("import torch\nTABLE = torch.ones(9)")
    monkeypatch.syspath_prepend(Path.cwd())
    book.run("""
        with reclaim.scope():
            from time import perf_counter
            from torch import randn
            from tables import TABLE
            gelu, diverged, config = nn.functional.gelu, False, {"rates": [0.1]}
            class Net(nn.Module): ...
            hidden = block()
            step = (lambda weights: lambda: weights)(block())
    """)
    staying = ["perf_counter", "randn", "TABLE", "gelu", "diverged", "config", "Net"]
    assert all(name in book for name in staying) and book.alive() == 0


@pytest.mark.parametrize(
    "body",
    [
        "for x in [block()]:\n        pass",
        "try:\n        1 / 0\n    except ZeroDivisionError:\n        x = block()",
        "with torch.no_grad():\n        (x, _), y = (block(), block()), block()",
        "print(len(x := block()))",
        "%time x = block()",
        "with reclaim.scope(keep='x'):\n        x = block()\n    assert len(x)",
    ],
)
def test_every_kind_of_assignment_counts(book, body):
    book.run(f"with reclaim.scope():\n    {body}")
    assert "x" not in book and book.alive() == 0


def test_a_cell_magic_inside_the_cell_magic(book):
    book.run("%%vram scope\n%%time\nx, done = block(), True")
    assert "x" not in book and book["done"] and book.alive() == 0


@pytest.mark.parametrize("manager", ["trial()", "ExitStack() as stack"])
def test_a_scope_that_another_context_manager_enters(book, manager):
    book.run(f"""
        from contextlib import ExitStack, contextmanager
        @contextmanager
        def trial():
            with reclaim.scope():
                yield
        with {manager}:
            "stack" in globals() and stack.enter_context(reclaim.scope())
            x = block()
    """)
    assert "x" not in book and book.alive() == 0


def test_a_context_manager_may_have_a_scope_of_its_own(book):
    book.shell.push({"alive": book.alive})
    book.run("""
        from contextlib import contextmanager
        @contextmanager
        def warmed_up():
            with reclaim.scope():
                scratch = block()
            yield alive()
        with warmed_up() as count:
            x = block()
    """)
    assert book["count"] == 0 and "x" in book


@pytest.mark.parametrize("own", ["pass", "loaded = None"])
def test_what_another_thread_assigns_stays(book, own):
    book.run(f"""
        import threading
        def load():
            global loaded
            loaded = block()
        def script():
            global loaded, mine
            with reclaim.scope() as fold:
                {own}
                mine = block()
                (worker := threading.Thread(target=load)).start()
                worker.join()
            return fold.report.notes
        notes = script()
    """)
    assert "loaded" in book and "mine" not in book and book.alive() == 1
    assert book["notes"][0].endswith(": loaded")


def test_the_rest_of_the_file_is_not_the_block():
    script = """if True:
        import threading, numpy, reclaim
        with reclaim.scope():
            mine = numpy.ones(9)
            worker = threading.Thread(target=lambda: globals().update(result=numpy.ones(9)))
            worker.start(), worker.join()
        result = result.sum()
        assert "mine" not in globals()
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_older_variable_stays_and_is_named(book):
    book.run("best = None\nwith reclaim.scope() as fold:\n    best = block()")
    assert book.alive() == 1
    assert book["fold.report.notes"] == ["not deleted, being older than the block: best"]


def test_what_a_kept_model_reads_stays(book):
    book.run("""
        with reclaim.scope(keep="net"):
            mask, unused = block(), block()
            def masked(x):
                return sum(x * mask for _ in "a")
            class Net(nn.Module):
                def forward(self, x):
                    return masked(x).mean()
            net = Net()
    """)
    assert book["net(2)"] == 2 and book.alive() == 1


@pytest.mark.parametrize("first_line", ["with reclaim.scope():", "%%vram scope\nif True:"])
def test_a_cell_that_failed_cleans_up_when_it_is_run_again(book, first_line):
    book.run("def train(model, size):\n    hidden = block()\n    return 1 / size")
    cell = first_line + "\n    model, losses = block(), [block()]\n    train(model, {})"
    for _ in range(2):
        book.run(cell.format(0), raises="ZeroDivisionError")
    book.run(cell.format(1))
    assert "model" not in book and "losses" not in book and book.alive() == 0


@pytest.mark.parametrize(
    "later",
    [
        "model = block()\nwith reclaim.scope():\n    model = block()",
        "best = None\nwith reclaim.scope():\n    best = model = model.add(1)",
        "with reclaim.scope():\n    if not DEVICE:\n        model = None",
    ],
)
def test_a_failed_cells_variable_that_the_user_has_taken_over_stays(book, later):
    book.run(
        "with reclaim.scope():\n    best, model = None, block()\n    1 / 0", "ZeroDivisionError"
    )
    book.run(later)
    assert "model" in book and "best" in book


def test_a_pass_that_failed_in_a_function_is_cleaned_up_by_the_next(book):
    book.shell.push({"alive": book.alive})
    book.run("""
        def search(data):
            for size in (0, 1):
                try:
                    with reclaim.scope():
                        hidden, data = block(), data + 1
                        1 / size
                except ZeroDivisionError:
                    pass
            return alive(), data
    """)
    assert book["search(torch.zeros(()))"] == (0, 2)


@pytest.mark.parametrize("use", ["bool(x)", "x == 1", "{x}", "f'{x}'", "x.shape", "x[0]", "x()"])
def test_a_deleted_local_raises_and_a_flag_keeps_its_value(book, use):
    book.run(f"""
        def trial():
            with reclaim.scope():
                x, diverged = block(), False
            assert diverged is False
            {use}
    """)
    assert 'scope(keep="x")' in book.run("trial()", raises="UnboundLocalError")


def test_a_value_that_the_block_returns_survives(book):
    book.run("""
        def build():
            for _ in "a":
                with reclaim.scope():
                    other = block()
                    result = block()
                    return result
    """)
    assert book["build().mean()"] == 1 and book.alive() == 0


def test_a_script_under_run_deletes_its_own_variables_and_not_the_notebooks(book):
    Path("train.py").write_text("""if True:
        import numpy, reclaim, weakref
        with reclaim.scope():
            a = numpy.ones(1 << 20)
            first = weakref.ref(a)
        b, c = numpy.ones(1 << 20), numpy.ones(1 << 20)
        second, third = weakref.ref(b), weakref.ref(c)
        reclaim.release("b"), reclaim.track("c"), reclaim.free_all()
        survivors = [first(), second(), third()]
    """)
    book.run("a, b, c = block(), block(), block()\n%run train.py")
    assert book["survivors"] == [None] * 3 and book.alive() == 3
