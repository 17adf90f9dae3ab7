"""``%vram``: a thin front for the functions in ``reclaim``."""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class, no_var_expand

import reclaim


class HelpShown(Exception):
    pass


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage().strip()}")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise HelpShown


def build_parser() -> Parser:
    parser = Parser(prog="%vram", description="With no subcommand: where the memory is.")
    parser.set_defaults(run=lambda _: reclaim.status())
    commands = parser.add_subparsers(dest="command", metavar="SUBCOMMAND")

    def command(name: str, summary: str, run: Callable[[Any], object]) -> Parser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=run)
        return subparser

    def dry_run(subparser: Parser) -> None:
        subparser.add_argument("-n", "--dry-run", action="store_true", help="only predict")

    free = command(
        "free", "give back what no variable needs", lambda a: reclaim.free_all(a.dry_run)
    )
    dry_run(free)

    who = command("who", "who holds what", lambda a: reclaim.holders(" ".join(a.names) or None))
    who.add_argument("names", nargs="*", metavar="NAME")

    release = command(
        "release",
        "delete variables and free their memory, whoever else holds it",
        lambda a: reclaim.release(" ".join(a.names), dry_run=a.dry_run),
    )
    release.add_argument("names", nargs="+", metavar="NAME")
    dry_run(release)

    scope = command(
        "scope",
        "as %%%%vram scope: run the cell, then delete the names it created",
        lambda a: reclaim.scope(keep=a.keep),
    )
    scope.add_argument("-k", "--keep", nargs="+", action="extend", default=[], metavar="NAME")
    return parser


@magics_class
class VramMagics(Magics):
    parser = build_parser()

    @no_var_expand  # type: ignore[untyped-decorator]
    @line_cell_magic
    def vram(self, line: str, cell: str | None = None) -> object:
        words = line.partition("#")[0].split()
        try:
            arguments = self.parser.parse_args([word.lower() for word in words[:1]] + words[1:])
        except HelpShown:
            return None
        if (arguments.command == "scope") != (cell is not None):
            raise UsageError("only scope takes a cell: write %%vram scope, and %vram for the rest")
        if cell is not None:
            return self.run_scoped(arguments.run(arguments), cell)
        try:
            return arguments.run(arguments)
        except (NameError, ValueError, reclaim.ReclaimError) as error:
            # A traceback would replace the one that holds the memory, and end %debug.
            raise UsageError(str(error)) from None

    vram.__doc__ = parser.format_help()

    def run_scoped(self, scope: reclaim.scope, cell: str) -> object:
        shell: Any = self.shell
        source = shell.transform_cell(cell)
        code = shell.compile(source, shell.compile.cache(source), "exec")
        with scope:
            exec(code, shell.user_global_ns, shell.user_ns)
        return scope.report
