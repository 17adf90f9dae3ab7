"""What a target means: a name, several names, or an object."""

import pytest

import reclaim


@pytest.mark.parametrize(
    "typed", [("a", "b"), ("a, b",), (" 'a' \"b\" ",), ("a,b", "a"), (["a", "b"],)]
)
def test_names_may_be_typed_in_any_usual_way(book, typed):
    book.run("a, b, c = block(), block(), block()")
    reclaim.release(*typed)
    assert book.alive() == 1 and "c" in book
