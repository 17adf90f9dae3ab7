"""retry_on_oom."""

import inspect
import weakref

import pytest
import torch

import reclaim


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
        ({"batch_size": 40}, lambda f: f("x", 24), [24, 12, 6]),
        ({}, lambda f: f(batch_size=11, data="x"), [11, 5]),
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
