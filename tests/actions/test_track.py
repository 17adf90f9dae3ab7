"""track(): variables for the next free_all() to delete."""

import pytest

import reclaim


def test_deletes_tracked_variables_once(book, device):
    book.run("a, b, c = block(), block(), block()\nb")
    reclaim.track("a")
    reclaim.track(book["b"])
    reclaim.free_all(dry_run=True)
    assert book.alive() == 3
    reclaim.free_all()
    assert ("a" in book, "b" in book, "c" in book, book.alive()) == (False, False, True, 1)
    book.run("a = 1")
    reclaim.free_all()
    assert "a" in book


def test_tracking_needs_a_name(book):
    with pytest.raises(ValueError, match="no name to track"):
        reclaim.track([])


@pytest.mark.parametrize("name", ["x", "results"])
@pytest.mark.parametrize("value", ["block()", "[block()]", "[]", "{}", "None"])
@pytest.mark.parametrize("ending", ["del {name}", "get_ipython().user_ns.pop('{name}')"])
def test_a_later_variable_of_the_same_name_is_not_tracked(book, name, value, ending):
    book.run(f"""
        {name} = {value}
        reclaim.track("{name}")
        {ending.format(name=name)}
        {name} = {value}
        reclaim.free_all();
    """)
    assert name in book


@pytest.mark.parametrize(
    "cells",
    [
        ["results = block()"],
        ["results = None\nresults = [0.93]"],
        ["results = [block()]", "results = [block()]"],
    ],
)
def test_assigning_a_variable_ends_its_tracking(book, cells):
    book.run("results = [block()]\nreclaim.track(results)")
    for cell in cells:
        book.run(cell)
    reclaim.free_all()
    assert "results" in book


def test_tracking_follows_a_list_as_it_fills_and_keeps_nothing_alive(book):
    book.run("losses, gone = [], [block()]\nreclaim.track('losses gone', 'losses')\ndel gone")
    assert book.alive() == 0
    book.run("losses += [block()]")
    reclaim.free_all()
    assert "losses" not in book and book.alive() == 0
