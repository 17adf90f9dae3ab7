"""Runs the Python examples in the README and docs/, and checks the links between the pages."""

import re
from pathlib import Path

import pytest
import simulated

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS_GPU = "# Needs a GPU."


def examples(page, on_gpu):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [block for block in blocks if block.startswith(NEEDS_GPU) == on_gpu]


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p, False)], ids=lambda p: p.name)
def test_a_pages_examples_run_as_one_notebook(book, page):
    for example in examples(page, on_gpu=False):
        assert "UsageError" not in book.run(example)


@pytest.mark.parametrize("example", [e for page in PAGES for e in examples(page, True)], ids=len)
def test_an_example_that_needs_a_gpu_runs_on_the_simulator(example):
    simulated.run_with_torch(f"""
        from shells import Book
        with Book("cuda") as book:
            assert "UsageError" not in book.run({example!r})
            values = torch.arange(MiB)
            assert torch.equal(values.cuda().cpu(), values)
            is_pluggable = torch.cuda.get_allocator_backend() == "pluggable"
            assert is_pluggable == {"change_current_allocator" in example}
    """)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
