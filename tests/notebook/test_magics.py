"""The magic as people type it: help, mistakes, completion, loading and unloading."""

import pytest
from IPython.core.completer import provisionalcompleter
from vramreclaim._commands import status  # noqa: F401 (importing fills the table)
from vramreclaim._syntax import SUBCOMMANDS


def completions(book, text):
    book.shell.Completer.use_jedi = False
    with provisionalcompleter():
        return [found.text for found in book.shell.Completer.completions(text, len(text))]


def attachments(shell):
    return (
        {event: list(hooks) for event, hooks in shell.events.callbacks.items()},
        {kind: sorted(table) for kind, table in shell.magics_manager.magics.items()},
        {key: len(c.chain) for key, c in shell.strdispatchers["complete_command"].strs.items()},
        list(shell.input_transformers_cleanup),
        len(shell.configurables),
    )


@pytest.mark.parametrize("line", ["%vram?", "%vram help", "%vram --help", "%vram -h"])
def test_the_overview_lists_every_subcommand(book, line):
    book.shell.display_page = True
    shown = book.run(line)
    assert [name for name in SUBCOMMANDS if f"%vram {name} " not in shown] == []


@pytest.mark.parametrize("name", SUBCOMMANDS)
def test_every_subcommand_has_help(book, name):
    shown = book.run(f"%vram {name} --help")
    assert shown.startswith(f"usage: {SUBCOMMANDS[name].form}")
    assert SUBCOMMANDS[name].description.splitlines()[0] in shown
    assert book.run(f"%vram help {name}") == book.run(f"%vram {name}?") == shown


@pytest.mark.parametrize(
    ("cell", "advice"),
    [
        ("%vram fre", "Did you mean %vram free?"),
        ("%vram help fre", "Did you mean %vram free?"),
        ("%vram model", "usage: %vram [status | free | who"),
        ("%vram free model", "usage: %vram free [-n]"),
        ("%vram release", "usage: %vram release [-n] NAME"),
        ("%vram release modle", "Did you mean model?"),
        ("%vram release 'model", "no closing quotation"),
        ("%vram scope", "usage: %%vram scope"),
        ("%%vram free\ndel model", "%vram free takes one % sign"),
        ("%%vram scope\ndel model\nawait other()", "with reclaim.scope():"),
    ],
)
def test_a_mistake_shows_the_right_form_and_changes_nothing(book, cell, advice):
    book.run("model = block()")
    assert advice in book.run(cell, raises="UsageError")
    assert "model" in book


@pytest.mark.parametrize(
    "line",
    [
        "%vram release a b",
        "%vram  Release a, b  # both",
        "%vram release \"a\" 'b'",
        "%vram release a,b",
        "vram release a b",
    ],
)
def test_names_may_be_typed_loosely(book, line):
    book.run("a, b, c = block(), block(), block()")
    book.run(line)
    assert [name for name in "abc" if name in book] == ["c"]


def test_an_option_may_stand_between_names(book):
    book.run("a, b = block(), block()")
    assert "Would free 8.0 MiB" in book.run("%vram release a --dry-run b")


@pytest.mark.parametrize("line", ["%vram free_all", "%vram free()", "%vram FREE"])
def test_the_name_of_the_function_works_too(book, line):
    book.run("block()")
    book.run(line)
    assert book.alive() == 0


def test_a_result_shows_in_the_middle_of_a_cell_and_leaves_the_last_output(book):
    book.run("weights = block(); 42")
    assert "weights" in book.run("%vram who\npass")
    book.run("%vram")
    assert book["_"] == 42


def test_a_scope_shows_its_last_expression_without_keeping_it(book):
    assert "tensor([2., 2." in book.run("%%vram scope\nx = block()\nx.mul_(2)")
    assert "tensor([" not in book.run("%%vram scope\nx = block()\nx.mul_(2);")
    assert book.alive() == 0


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("%vram ", list(SUBCOMMANDS)),
        ("%vram rel", ["release"]),
        ("%vram help fr", ["free"]),
        ("x = 1\n%vram wh", ["who"]),
        ("%vram who mo", ["model", "moments"]),
        ("%vram release model mo", ["moments"]),
        ("%vram release -n mod", ["model"]),
        ("%vram release model --d", ["--dry-run"]),
        ("%%vram scope --keep model mom", ["moments"]),
    ],
)
def test_completion(book, text, expected):
    book.run("import os as module; model = moments = block()")
    assert sorted(completions(book, text)) == sorted(expected)


def test_loading_again_adds_nothing_and_unloading_leaves_nothing(book):
    loaded = attachments(book.shell)
    for again in ["%load_ext vramreclaim", "%reload_ext vramreclaim"]:
        book.run(again)
        assert [len(part) for part in attachments(book.shell)[0].values()] == [
            len(part) for part in loaded[0].values()
        ]
        assert attachments(book.shell)[1:] == loaded[1:]
    book.run("%unload_ext vramreclaim")
    hooks, magics, completers, transformers, configurables = attachments(book.shell)
    functions = [*sum(hooks.values(), []), *transformers]
    assert [f for f in functions if "reclaim" in str(getattr(f, "__module__", ""))] == []
    assert "vram" not in magics["line"] + magics["cell"] and "%vram" not in completers
    assert configurables == loaded[-1] - 1
    book.run("%vram", raises="UsageError")
    book.run("%load_ext vramreclaim")
    assert "Host RAM" in book.run("%vram")
