"""Tab completion for ``%vram``."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any

from vramreclaim._syntax import SUBCOMMANDS, VARIABLE, Argument, Subcommand, find


def complete(shell: Any, event: Any) -> list[str]:
    """IPython keeps those that begin with what has been typed."""
    line = event.text_until_cursor.rpartition("\n")[2]
    words = line.split()[1:]
    partial = words.pop() if words and not line[-1].isspace() else ""
    command = find(words[0]) if words else None
    if command is None or command.name == "help":
        return list(SUBCOMMANDS)
    options = [argument.names[-1] for argument in command.arguments if argument.is_option]
    argument = awaited(command, words[1:])
    if argument is None or partial.startswith("-"):
        return [*options, "--help"]
    if argument.options.get("metavar") == VARIABLE:
        return [name for name in variables(shell) if name not in words[1:]]
    return list(argument.suggestions)


def awaited(command: Subcommand, words: list[str]) -> Argument | None:
    """The argument that the next word would belong to."""
    flag = next((word for word in reversed(words) if word.startswith("-")), None)
    for option in command.arguments:
        has_value = option.options.get("action") != "store_true"
        if flag in option.names and has_value and (flag == words[-1] or "nargs" in option.options):
            return option
    return next((argument for argument in command.arguments if not argument.is_option), None)


def variables(shell: Any) -> Iterable[str]:
    for name, value in sorted(shell.user_ns.items()):
        is_shells = name in shell.user_ns_hidden and shell.user_ns_hidden[name] is value
        if not (is_shells or name.startswith("_") or issubclass(type(value), ModuleType)):
            yield name
