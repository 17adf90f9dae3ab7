"""Measures the walk's time and memory on large heaps, each in a process of its own.

python benchmarks/heaps.py
"""

import gc
import sys
from pathlib import Path

import psutil
from timing import apart, race_the_walk

import reclaim

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
from shells import Book  # noqa: E402

LISTS = "it = [[n] for n in range(N)] + [block()]"
TENSORS = "it = [torch.ones(4) for _ in range(N)]"
# How many items, and how many objects each is. A tensor's storage is an object, and an autograd
# node has a saved tensor.
HEAPS = [
    ("lists", 1_000_000, 1, LISTS),
    ("lists", 10_000_000, 1, LISTS),
    ("lists in a chain", 1_000_000, 1, "it = [block()]\nfor _ in range(N):\n    it = [it]"),
    ("tensors", 100_000, 2, TENSORS),
    ("tensors", 1_000_000, 2, TENSORS),
    (
        "tensors in a doubly linked list",
        100_000,
        3,
        "it = [0, 0, 0]\nfor _ in range(N):\n    it = [it, torch.ones(4), 0]\n    it[0][2] = it",
    ),
    (
        "autograd nodes",
        100_000,
        3,
        "it = torch.ones(4, requires_grad=True)\nfor _ in range(N):\n    it = it.sin()",
    ),
]


def walk_bytes():
    """The rise in the process's peak. An earlier walk has had torch make its Python objects."""
    reclaim.free_all()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = psutil.Process().memory_info().rss
    reclaim.holders()
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 - before


def measure(name, count, objects_each, cell):
    gc.disable()
    with Book() as book:
        book.run("from transformers import Trainer")
        gc.collect()
        for_libraries = walk_bytes()
        book.run(f"N = {count}\n{cell}")
        each = (walk_bytes() - for_libraries) / count / objects_each
        race_the_walk(f"{count:,} {name}", 3)
        print(
            f"    {each:.0f} bytes an object, and {for_libraries / 2**20:.0f} MiB for the libraries"
        )


if __name__ == "__main__":
    for heap in HEAPS:
        apart(measure, *heap)
