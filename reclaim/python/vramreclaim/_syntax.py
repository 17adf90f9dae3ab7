"""How a subcommand is declared. Its parser, help and completions all come from that one place."""

import argparse
import difflib
import inspect
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from IPython.core.error import UsageError

VARIABLE = "NAME"
"""The metavar of an argument that names variables."""


class Argument:
    """What to pass to ``add_argument``, and any ``suggestions`` for tab completion."""

    def __init__(self, *names: str, suggestions: Sequence[str] = (), **options: Any) -> None:
        self.names, self.options = names, options
        self.suggestions = suggestions or options.get("choices", ())
        self.is_option = names[0].startswith("-")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage().strip()}")


@dataclass
class Subcommand:
    run: Callable[..., object]
    arguments: Sequence[Argument]
    aliases: Sequence[str]
    takes_cell: bool
    may_take_cell: bool

    @property
    def name(self) -> str:
        return self.run.__name__.removesuffix("_")

    @property
    def form(self) -> str:
        return f"{'%%' if self.takes_cell else '%'}vram {self.name}"

    @property
    def description(self) -> str:
        return inspect.getdoc(self.run) or ""

    def parser(self) -> Parser:
        parser = Parser(
            prog=self.form,
            description=self.description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            add_help=False,
        )
        for argument in self.arguments:
            parser.add_argument(*argument.names, **argument.options)
        # Before Python 3.12, intermixed parsing takes the % in `prog` for a format.
        parser.usage = parser.format_usage().removeprefix("usage: ").strip().replace("%", "%%")
        return parser


SUBCOMMANDS: dict[str, Subcommand] = {}


def subcommand(
    *arguments: Argument,
    aliases: Sequence[str] = (),
    takes_cell: bool = False,
    may_take_cell: bool = False,
) -> Callable[[Callable[..., object]], Subcommand]:
    """Adds the function as a subcommand. It gets the arguments by keyword, its docstring is the
    help, and what it returns is displayed."""

    def register(run: Callable[..., object]) -> Subcommand:
        command = Subcommand(run, arguments, aliases, takes_cell, takes_cell or may_take_cell)
        return SUBCOMMANDS.setdefault(command.name, command)

    return register


def find(typed: str) -> Subcommand | None:
    word = typed.lower().removesuffix("()")
    return next((c for c in SUBCOMMANDS.values() if word in (c.name, *c.aliases)), None)


def require(typed: str) -> Subcommand:
    if command := find(typed):
        return command
    close = difflib.get_close_matches(typed.lower(), SUBCOMMANDS, n=1)
    hint = f" Did you mean {SUBCOMMANDS[close[0]].form}?" if close else ""
    raise UsageError(
        f"there is no subcommand {typed!r}.{hint}\nusage: %vram [{' | '.join(SUBCOMMANDS)}]"
    )


def split(line: str) -> list[str]:
    try:
        return shlex.split(line, comments=True)
    except ValueError as error:
        raise UsageError(f"{str(error).lower()} in: %vram {line}") from None


def overview() -> str:
    width = max(len(command.form) for command in SUBCOMMANDS.values())
    rows = (f"  {c.form:{width}}  {c.description.splitlines()[0]}" for c in SUBCOMMANDS.values())
    return "\n".join(
        [
            "See who holds GPU memory, and get it back without a restart.",
            "",
            *rows,
            "",
            "%vram alone is %vram status. Each has its own help: %vram free --help",
            "The functions in reclaim do the same, and return their results as data.",
        ]
    )
