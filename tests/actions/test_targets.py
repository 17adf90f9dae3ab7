"""What a target means: a name, several names, or an object."""

import pytest

import reclaim


@pytest.mark.parametrize("typed", [("a", "b"), ("a, b",), (" 'a' \"b\" ",), ("a,b", "a")])
def test_names_may_be_typed_in_any_usual_way(book, typed):
    book.run("a, b, c = block(), block(), block()")
    reclaim.release(*typed)
    assert book.alive() == 1 and "c" in book


@pytest.mark.parametrize("columns", ["['a', 'b']", "('a', 'b')"])
def test_a_list_of_strings_is_an_object(book, columns):
    book.run(f"a, b = block(), block()\ncolumns = {columns}")
    book.run("reclaim.track(columns), reclaim.release(columns), reclaim.free_all();")
    assert "release(*names)" in book.run("reclaim.release(list('ab'))", raises="TypeError")
    assert book.alive() == 2
