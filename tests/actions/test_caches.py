"""Which of a library's ``lru_cache``s are cleared, and how the others are named."""

import sys

import pytest
from shells import held

import reclaim

LIBRARY = """
import collections, functools, numpy, torch
N = 1 << 20
Pair = collections.namedtuple("Pair", "values size")

def frozen(array):
    array.flags.writeable = False
    return array

def hide(function):
    return functools.wraps(function)(lambda *arguments: function(*arguments))

{decorator}
def lookup(key):
    return {result}
"""
DECORATORS = ["@functools.cache", "@functools.lru_cache(4)"]


@pytest.fixture
def install(book, tmp_path, monkeypatch):
    def install(result, decorator="@functools.cache", folder="site-packages"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "store.py").write_text(LIBRARY.format(**locals()))
        monkeypatch.syspath_prepend(tmp_path / folder)
        book.run("import store")

    yield install
    del sys.modules["store"]


def entries(book):
    return book["store.lookup.cache_info().currsize"]


@pytest.mark.parametrize("decorator", DECORATORS)
@pytest.mark.parametrize(
    "result", ["torch.ones(N)", "Pair(torch.ones(N), (N, 'x', None))", "frozen(numpy.ones(N))"]
)
def test_results_without_state_are_cleared(book, install, result, decorator):
    install(result, decorator)
    book.run("store.lookup(1), store.lookup('b');")
    assert reclaim.free_all().dropped[0].name == "store's cache of lookup" and entries(book) == 0


def test_a_dead_class_that_was_inspected_is_freed(book):
    book.run("""
        import inspect
        def look():
            weight = block()
            inspect.getattr_static(type("Layer", (), {"get": lambda _: weight})(), "get")
        look()
    """)
    reclaim.free_all()
    assert book.alive() == 0


def test_a_dead_object_that_is_only_a_key_is_freed(book, install):
    install("len(key)")
    book.run("store.lookup(block());")
    reclaim.free_all()
    assert book.alive() == 0


@pytest.mark.parametrize(
    ("result", "use"),
    [
        ("{}", "store.lookup(1)['vectors'] = block()"),
        ("(0, [])", "store.lookup(1)[1].append(block())"),
        ("torch.ones(N) if key else {}", "store.lookup(1); store.lookup(0)['rate'] = 3"),
        ("torch.ones(N)", "store.lookup(1)[:9].zero_();"),
        ("torch.ones(N)", "store.lookup(1).numpy()[0] = 7"),
        ("torch.ones(N)", "store.lookup(1).label = 'mine'"),
        ("torch.ones(N)", "handle = store.lookup(1); store.lookup(2);"),
        ("torch.randn(N)", "store.lookup(1);"),
        ("numpy.ones(N)", "store.lookup(1)[0] = 7"),
        ("torch.nn.Linear(N, 1)", "store.lookup(1);"),
        ("type('Made', (), {'table': torch.ones(N)})", "store.lookup(1);"),
    ],
)
@pytest.mark.parametrize("decorator", DECORATORS)
def test_results_that_may_hold_state_stay(book, install, result, use, decorator):
    install(result, decorator)
    book.run(use)
    before = entries(book)
    book.run("with reclaim.scope():\n    pass\nreclaim.free_all();")
    assert entries(book) == before > 0


@pytest.mark.parametrize(
    ("decorator", "folder", "result"),
    [
        ("@functools.cache", "site-packages", "[key]"),
        ("@hide\n@functools.cache", "site-packages", "[key]"),
        ("@functools.cache", "project", "len(key)"),
    ],
)
def test_a_cache_that_stays_is_named_with_a_call_that_clears_it(
    book, install, decorator, folder, result
):
    install(result, decorator, folder)
    book.run("store.lookup(block());\nreclaim.free_all();")
    assert book.alive() == 1
    book.run(held(book)["store's cache of lookup"].advice.split()[-3])
    assert book.alive() == 0
