"""retry_on_oom."""

import errno
import functools
import inspect
import io
import itertools
import queue
import sys
import types
import weakref

import pytest
import torch

import reclaim
from reclaim import _core


def fitting(limit, tried):
    def train(data, batch_size=64):
        """Trains."""
        tried.append(batch_size)
        if batch_size > limit:
            raise torch.OutOfMemoryError(f"CUDA out of memory at {batch_size}")
        return data, batch_size

    return train


@pytest.mark.parametrize(
    ("options", "call", "expected"),
    [
        ({}, lambda f: f("x"), [64, 32, 16, 8]),
        ({"batch_size": 40}, lambda f: f("x"), [40, 20, 10]),
        ({"floor": 9}, lambda f: f("x"), [64, 32, 16, 9]),
    ],
)
def test_halves_until_it_fits_and_remembers(options, call, expected, capsys):
    tried = []
    train = reclaim.retry_on_oom(**options)(fitting(10, tried))
    assert call(train) == call(train) == ("x", expected[-1])
    assert tried == [*expected, expected[-1]] and train.batch_size == expected[-1]
    assert capsys.readouterr().err.count("Nothing was rolled back") == len(expected) - 1


def test_raises_the_last_error_at_the_floor():
    with pytest.raises(torch.OutOfMemoryError, match="at 16$") as caught:
        reclaim.retry_on_oom(fitting(0, []), floor=16)("x")
    assert caught.value.__context__ is None


def test_frees_the_failed_attempt_first_and_works_as_a_method():
    attempts = []

    class Trainer:
        @reclaim.retry_on_oom(batch_size="n")
        def fit(self, n):
            assert all(attempt() is None for attempt in attempts)
            activations = torch.ones(n)
            activations.cycle = [activations]
            attempts.append(weakref.ref(activations))
            if n > 2:
                raise RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED")
            return n

    assert Trainer().fit(8) == 2


def test_other_errors_pass_and_the_function_keeps_its_face():
    train = reclaim.retry_on_oom(fitting(None, tried := []))
    with pytest.raises(TypeError):
        train("x")
    assert tried == [64] and (train.__name__, train.__doc__) == ("train", "Trains.")
    assert list(inspect.signature(train).parameters) == ["data", "batch_size"]


def test_misuse_is_explained():
    with pytest.raises(TypeError, match='no parameter "batch_size"'):
        reclaim.retry_on_oom(lambda size: 0)
    with pytest.raises(TypeError, match="pass batch_size"):
        reclaim.retry_on_oom(lambda batch_size: 0)()
    with pytest.raises(TypeError, match="generator"):
        reclaim.retry_on_oom(lambda batch_size: (yield))
    with pytest.raises(ValueError, match="at least 1"):
        reclaim.retry_on_oom(batch_size=0)


def test_a_size_that_the_caller_passed_is_always_tried_and_never_shrunk_silently(capsys):
    train = reclaim.retry_on_oom(batch_size=40)(fitting(10, tried := []))
    for call in (lambda: train("x", 12), lambda: train(batch_size=12, data="x")):
        assert call() == ("x", 6) and "less than the caller passed" in capsys.readouterr().err
    assert train("x") == ("x", 10) and tried == [12, 6, 12, 6, 40, 20, 10]


class Rows(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self._rows = rows

    def __iter__(self):
        return iter(self._rows)


SOURCES = {
    "iterator": lambda: iter(range(9)),
    "generator": lambda: (row for row in range(9)),
    "map": lambda: map(str, range(9)),
    "file": lambda: io.StringIO("row\n" * 9),
    "queue": queue.Queue,
    "in a dict": lambda: {"train": [itertools.count()]},
    "in an attribute": lambda: types.SimpleNamespace(rows=iter("abc")),
    "in a partial": lambda: functools.partial(next, iter("abc")),
    "in a loader": lambda: torch.utils.data.DataLoader(Rows(iter("abc"))),
}


@pytest.mark.parametrize("source", SOURCES)
def test_data_that_cannot_be_read_twice_is_not_retried(source):
    train = reclaim.retry_on_oom(fitting(10, tried := []))
    with pytest.raises(reclaim.ReclaimError, match="used up part of the .* in data") as caught:
        train(SOURCES[source]())
    assert tried == [64] and isinstance(caught.value.__cause__, torch.OutOfMemoryError)
    assert train(SOURCES[source](), 8)[1] == 8


def test_data_that_can_be_read_twice_is_retried(tmp_path):
    loader = torch.utils.data.DataLoader(Rows(range(9)))
    model = torch.nn.Linear(2, 2)
    with open(tmp_path / "log", "w") as log:
        data = loader, model, torch.optim.Adam(model.parameters()), log, sys.stderr, range(9)
        assert reclaim.retry_on_oom(fitting(10, []))(data)[1] == 8


@pytest.mark.parametrize(
    ("read", "where"),
    [("next(stream)", "stream"), ("helper()", "stream"), ("rows.pop()", "rows")],
)
def test_a_global_stream_or_a_list_that_shrank_is_not_retried(book, read, where):
    cell = f"""
        stream = iter(range(9))
        helper = lambda: next(stream)
        @reclaim.retry_on_oom(batch_size=8)
        @torch.no_grad()
        def embed(rows, batch_size):
            {read}
            raise MemoryError
        embed([1, 2, 3])
    """
    assert f"in {where}, and" in book.run(cell, raises="ReclaimError")


@pytest.mark.parametrize("size", [1, 8])
def test_an_earlier_cells_traceback_goes_before_the_size_does(book, size):
    book.shell.push({"alive": book.alive})
    book.run("""
        def step(batch_size):
            hidden = block()
            if batch_size > 8 or alive() > 1:
                raise MemoryError
            return batch_size
    """)
    book.run("step(64)", raises="MemoryError")
    printed = book.run(f"fitted = reclaim.retry_on_oom(batch_size={size})(step)()")
    assert book["fitted"] == size and "dropped the last traceback" in printed


def caused_by(cause):
    error = LookupError("the step failed")
    error.__cause__ = cause
    return error


LibraryError = type("Fail", (Exception,), {"__str__": lambda _: 1 / 0})


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ValueError("RESOURCE_EXHAUSTED: Out of memory allocating 268435456 bytes."), True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), True),
        (RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"), True),
        (RuntimeError("std::bad_alloc"), True),
        (LibraryError("Failed to allocate memory for requested buffer of size 9"), True),
        (LibraryError(2, "Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY"), True),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), True),
        (caused_by(MemoryError()), True),
        (RuntimeError("429 RESOURCE_EXHAUSTED: quota exceeded"), False),
        (KeyError("out of memory"), False),
        (OSError(errno.ENOSPC, "No space left on device"), False),
    ],
    ids=repr,
)
def test_which_errors_mean_out_of_memory(book, error, expected):
    assert (_core.oom_note(error) is not None) == expected
