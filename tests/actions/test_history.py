"""history(), %vram watch and %vram plot."""

import pytest
import simulated
from shells import MiB

# Larger than any block that malloc would keep for reuse, so the process's size follows exactly.
LEAK = "kept.append(block(40))"


def growing(book):
    return book["reclaim.history().growing"]


def rerun(book, source, times):
    return [book.run(source) for _ in range(times)]


def test_each_cell_is_recorded_with_its_change(book, device):
    book.run("# Set up\n\nx = block(40)\ny = 1")
    book.run("del x; 1 / 0", raises="ZeroDivisionError")
    made, deleted = book["reclaim.history().to_dict()"]["cells"]
    assert (made["number"], made["source"], made["failed"]) == (1, "x = block(40)…", False)
    assert (deleted["number"], deleted["failed"]) == (2, True)
    assert made["devices"][0]["device"] == device
    assert made["devices"][0]["change_bytes"] >= 39 * MiB
    assert deleted["devices"][0]["change_bytes"] <= -20 * MiB


def test_blank_and_nested_cells_are_not_recorded(book):
    book.run("")
    book.run("%%capture\nx = block(40)")
    (cell,) = book["reclaim.history().cells"]
    assert cell.source == "%%capture…" and cell.devices[-1].change_bytes >= 39 * MiB


def test_watching_prints_one_line_a_cell_until_it_is_turned_off(book, device):
    assert book.run("x = block(40)") == ""
    book.run("%vram watch")
    (line,) = book.run("y = block(40)").splitlines()
    assert "(+40." in line and "peak" in line
    assert book.run("%vram watch OFF") == book.run("z = block(40)") == ""


def test_watching_names_the_variable_that_grew(book, device):
    book.run("kept, decoy = [], block(120)\n%vram watch")
    first, second = rerun(book, LEAK, 2)
    book.run("another = block(80)")
    third, fourth = rerun(book, LEAK, 2)
    assert "grown" not in first + second
    assert "has grown 3 runs in a row" in third and third.endswith(": kept[0..2]\n")
    assert "has grown 4 runs in a row" in fourth and fourth.endswith(": kept\n")
    (growth,) = growing(book)
    assert (growth.holder, growth.path, growth.device) == ("kept", "kept[0..3]", device)
    assert growth.holder_is_measured


@pytest.mark.saved_tensors
def test_without_watching_the_variable_is_a_guess_and_says_so(book, device):
    book.run("model, losses = nn.Linear(4096, 4096).to(DEVICE), []")
    rerun(book, "losses.append(model(block(40).view(-1, 4096)[:1]).sum())", 4)
    (growth,) = growing(book)
    assert (growth.cell, growth.holder, growth.holder_is_measured) == (5, "losses", False)
    chart = book.run("%vram plot")
    assert "Cell 5 has grown 4 runs" in chart and "a guess" in chart and "█" in chart


@pytest.mark.parametrize("switch", ["on", "off"])
def test_a_cell_may_grow_by_its_outputs(book, device, switch):
    book.run(f"%vram watch {switch}")
    rerun(book, "block(40)", 4)
    (growth,) = growing(book)
    assert growth.holder.startswith("Out[") and "%vram free" in growth.advice


def test_an_edited_cell_is_known_by_its_id(book, device):
    book.run("kept = []")
    for edit in range(3):
        book.shell.run_cell(f"{LEAK}  # try {edit}", store_history=True, cell_id="one")
    assert [growth.holder for growth in growing(book)] == ["kept"]


def test_growth_outside_tensors_blames_no_variable(book):
    book.run("kept, decoy = [], block(120)\n%vram watch")
    assert "not in any tensor" in rerun(book, "kept.append(b'x' * (40 << 20))", 3)[-1]
    assert growing(book)[0].holder is None


@pytest.mark.parametrize(
    "cells",
    [["x = block(40)"] * 4, ["x = block(40)", "del x"] * 4],
    ids=["rebound", "freed between runs"],
)
def test_a_cell_that_returns_to_its_level_is_not_growing(book, device, cells):
    for cell in cells:
        book.run(cell)
    assert growing(book) == []


def test_a_cell_that_stops_growing_is_no_longer_listed(book, device):
    book.run("kept = []")
    rerun(book, f"if len(kept) < 3: {LEAK}", 3)
    assert len(growing(book)) == 1
    book.run(f"if len(kept) < 3: {LEAK}")
    assert growing(book) == []


def test_the_history_holds_no_objects(book, device):
    book.run("kept = []\n%vram watch")
    rerun(book, LEAK, 3)
    book.run("history = reclaim.history(); del kept")
    assert book.alive() == 0


def test_outside_a_shell_the_history_says_how_to_record():
    assert "%load_ext vramreclaim" in simulated.run("import reclaim; print(reclaim.history())")


PEAKS = """
from shells import Book, MiB
with Book("cuda:0") as book:
    def peak(cell):
        book.run(cell)
        memory = book["reclaim.history()"].cells[-1].devices[0]
        return (memory.peak_bytes - base) // MiB, memory.peak_is_exact

    book.run("def empty(mib): return torch.empty(mib << 18, device=DEVICE)")
    book.run("torch.cuda.init(); torch.cuda.empty_cache(); torch.cuda.reset_peak_memory_stats()")
    base = book["torch.cuda.memory_allocated()"]
    book.run("%vram watch")
    assert peak("empty(400); torch.cuda.empty_cache()") == (400, True)
    assert peak("x = empty(100)") == (100, True)
    assert peak("empty(60);") == (160, False)
    bound, is_exact = peak("for _ in range(50): empty(60)")
    assert 160 <= bound < 400 and not is_exact
    assert "peak at most" in book.run("empty(60);")
    assert book["torch.cuda.max_memory_allocated()"] == base + 400 * MiB
    assert peak("torch.cuda.reset_peak_memory_stats(); empty(20);") == (120, True)
"""


def test_peaks_are_exact_or_bounded_and_the_users_counter_is_untouched():
    simulated.run_with_torch(PEAKS)


@pytest.mark.gpu
def test_peaks_on_a_real_gpu():
    exec(PEAKS, {})
