"""The extension in a real ipykernel, whose event loop and frames a bare shell does not have."""

import pytest

kernels = pytest.importorskip("live_kernel", reason="needs the jupyter dependency group")

PRELUDE = """
import asyncio, torch
from torch.multiprocessing.reductions import StorageWeakRef
watched = []
def block(mib=8):
    tensor = torch.ones(mib << 18)
    watched.append(StorageWeakRef(tensor.untyped_storage()))
    return tensor
def train():
    activations = block()
    torch.empty(1 << 50)
async def train_later():
    batch = block()
    await asyncio.sleep(0)
    train()
async def make():
    await asyncio.sleep(0)
    return block()
"""
FAILING_CELLS = {
    "plain": "train()",
    "await": "await train_later()",
    "task": "await asyncio.create_task(train_later())",
    "gather": "await asyncio.gather(train_later())",
    "cell magic": "%%time\ntrain()",
    "scope": "%%vram scope\ntrain()",
}


@pytest.fixture(scope="module")
def process(tmp_path_factory):
    with kernels.started(tmp_path_factory.mktemp("kernel")) as kernel:
        kernel.run(PRELUDE)
        kernel.run("%load_ext vramreclaim")
        yield kernel


@pytest.fixture
def kernel(process):
    process.run("watched.clear(); reclaim.free_all();")
    return process


def alive(kernel):
    return int(kernel.evaluate("sum(not storage.expired() for storage in watched)"))


@pytest.mark.parametrize("cell", FAILING_CELLS.values(), ids=FAILING_CELLS)
def test_the_note_blames_the_traceback_and_free_drops_it(kernel, cell):
    (note,) = kernel.run(cell, raises="RuntimeError")
    heading, blamed, *rest = note["text/plain"].splitlines()
    assert "%vram free would give back" in heading and "the last traceback" in blamed
    assert rest == ["Next: %vram free"]
    assert "the last traceback" in note["text/html"]
    assert alive(kernel) > 0
    assert "the last traceback" in kernel.text("%vram free")
    assert alive(kernel) == 0


@pytest.mark.parametrize("cell", FAILING_CELLS.values(), ids=FAILING_CELLS)
def test_only_the_traceback_is_listed_as_a_holder(kernel, cell):
    kernel.run(cell, raises="RuntimeError")
    assert kernel.text("[h.name for h in reclaim.holders().holders]") == "['the last traceback']"


@pytest.mark.parametrize("cell", ["block()", "await make()", "display(block()); block()"])
@pytest.mark.parametrize("free", ["%vram free", "await asyncio.sleep(0)\n%vram free"])
def test_outputs_are_freed(kernel, cell, free):
    kernel.run(cell)
    assert alive(kernel) == 1
    assert "Out[" in kernel.text(free)
    assert alive(kernel) == 0


def test_the_note_is_not_repeated_under_the_next_cell(kernel):
    kernel.run("train()", raises="RuntimeError")
    assert kernel.run("pass") == []


def test_loading_only_after_the_error_is_soon_enough(kernel):
    kernel.run("%unload_ext vramreclaim")
    assert kernel.run("train()", raises="RuntimeError") == []
    kernel.run("%load_ext vramreclaim\n%vram free")
    assert alive(kernel) == 0


def test_a_mistyped_magic_does_not_hide_the_traceback(kernel):
    kernel.run("train()", raises="RuntimeError")
    kernel.run("%vram fre", raises="UsageError")
    kernel.run("%vram free")
    assert alive(kernel) == 0


def test_a_scope_may_await(kernel):
    kernel.run("with reclaim.scope():\n    made = await make()")
    assert alive(kernel) == 0


def test_watching_follows_cells_that_await(kernel):
    kernel.run("kept = []\n%vram watch")
    lines = [kernel.text("await asyncio.sleep(0); kept.append(block(40))") for _ in range(3)]
    kernel.run("%vram watch off\n%vram release kept")
    assert all("(+40." in line for line in lines)
    assert lines[-1].endswith("kept[0..2]")
    assert alive(kernel) == 0


def test_completion_offers_subcommands_and_variables(kernel):
    assert kernel.complete("%vram rele") == ["release"]
    assert kernel.complete("%vram who watch") == ["watched"]
