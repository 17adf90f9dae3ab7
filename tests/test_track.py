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
