"""``%vram``: finds the subcommand, runs it and displays the result."""

import re

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class, no_var_expand
from IPython.display import display

import reclaim
from vramreclaim import _commands, _syntax  # noqa: F401 (importing fills the table)

HELP_FLAGS = {"-h", "--help"}
QUESTION = re.compile(r"%?(%vram +\w+) *\?+\s*")


@magics_class
class VramMagics(Magics):
    @no_var_expand
    @line_cell_magic
    def vram(self, line: str, cell: str | None = None) -> None:
        # Returning the result would show it only on a cell's last line, and would replace `_`.
        if (result := dispatch(_syntax.split(line), cell)) is not None:
            display(result)  # type: ignore[no-untyped-call]

    vram.__doc__ = _syntax.overview()


def dispatch(words: list[str], cell: str | None) -> object:
    if HELP_FLAGS.intersection(words):
        return dispatch(["help", *(word for word in words[:1] if word not in HELP_FLAGS)], None)
    name, *rest = words or ["status"]
    command = _syntax.require(name)
    parser = command.parser()
    if command.takes_cell and cell is None:
        parser.error(f"{command.form} takes two % signs, and goes on the first line of its cell")
    if cell is not None and not command.may_take_cell:
        parser.error(f"{command.form} takes one % sign")
    arguments = vars(parser.parse_intermixed_args(rest))
    if cell is not None:
        return command.run(**arguments, cell=cell)
    try:
        return command.run(**arguments)
    except (NameError, ValueError, reclaim.ReclaimError) as error:
        # The message says what to do; a traceback would only bury it.
        raise UsageError(str(error)) from None


def expand_question(lines: list[str]) -> list[str]:
    """Turns ``%vram free?`` into its help. IPython would look for an object called ``free``."""
    question = len(lines) == 1 and QUESTION.fullmatch(lines[0])
    return [f"{question[1]} --help\n"] if question else lines
