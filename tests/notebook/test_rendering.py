"""The text and HTML forms of results."""

import re
from xml.etree import ElementTree

import pytest
import simulated
from shells import MiB

MARKUP = '"><script>alert(1)</script>\x1b[2J\n\u202e'
ALLOWED_TAGS = {"div", "span", "code", "table", "tbody", "tr", "td", "details", "summary"}


def parse(result):
    return ElementTree.fromstring(result._repr_html_())


def text_of(element):
    return " ".join(" ".join(element.itertext()).split())


@pytest.mark.parametrize("call", ["holders()", "free_all()", "history()"])
def test_the_users_text_stays_text(book, call):
    book.shell.push({MARKUP: []})
    for _ in range(3):
        book.run(f"'</div><script>\x1b'; globals()[{MARKUP!r}].append(block(40))")
    result = book[f"reclaim.{call}"]
    page = parse(result)
    assert {element.tag for element in page.iter()} <= ALLOWED_TAGS
    assert {name for element in page.iter() for name in element.attrib} <= {
        "class",
        "style",
        "title",
    }
    for form in [text_of(page), repr(result)]:
        assert r'"><script>alert(1)</script>\u{1b}[2J\n\u{202e}' in form
        assert not re.search("[\x1b\u202e]", form)


def test_names_in_any_script_are_shown_as_written(book):
    book.run("नमस्ते = {'น้ำหนัก': block()}")
    assert "नमस्ते['น้ำหนัก']" in book.run("%vram who")


def test_a_path_opens_into_its_branches_and_sharers(book):
    book.run("run = {'best': block(8), 'steps': [block(), block(), block()]}; best = run['best']")
    holders = book["reclaim.holders()"]
    branches = [(branch.path, branch.bytes) for branch in holders.holders[0].branches]
    assert branches == [("run['steps'][0..2]", 12 * MiB), ("run['best']", 8 * MiB)]
    assert text_of(parse(holders).find(".//details/table")) == (
        "12.0 MiB run['steps'][0..2] 8.0 MiB run['best'] 8.0 MiB shared with best"
    )


def test_a_long_list_is_folded(book):
    book.run("globals().update({f'x{n}': block(1) for n in range(30)})")
    holders = book["reclaim.holders()"]
    (folded,) = parse(holders).findall(".//details")
    assert "and 18 more" in repr(holders) and len(folded.findall(".//tr")) == 18


def test_each_gpu_has_a_bar_that_adds_up():
    form = simulated.run("""
        import reclaim
        sim.allocate(4 * GiB - CONTEXT_BYTES); sim.add_process(os.getppid(), 8 * GiB, gpu=1)
        print(reclaim.status()._repr_html_())
    """)
    bars = ElementTree.fromstring(form).findall(".//div[@title]/..")
    widths = [
        [float(re.search(r"([\d.]+)%", part.get("style"))[1]) for part in bar] for bar in bars
    ]
    assert [bar[0] for bar in widths] == [25, 50]
    assert [round(sum(bar)) for bar in widths] == [100, 100]
