"""Runs the body of a cell magic."""

import ast
import inspect
from types import CodeType
from typing import Any

from IPython.core.error import UsageError
from IPython.display import display

from reclaim import Report, _core


def run_in_scope(shell: Any, cell: str, keep: list[str] | None) -> Report | None:
    parts = compile_cell(shell, cell, "scope")
    with _core.cell_scope(keep, parts) as block:
        run(shell, cell, parts)
    return block.report


def run_fitted(shell: Any, cell: str, vram_limit: str | None) -> None:
    parts = compile_cell(shell, cell, "fit")
    with _core.fit(vram_limit):
        run(shell, cell, parts)


def compile_cell(shell: Any, cell: str, function: str) -> list[CodeType]:
    """The cell's statements, and its last expression. ``function`` is the magic's counterpart."""
    source = shell.transform_cell(cell)
    filename = shell.compile.cache(source)
    module = shell.transform_ast(shell.compile.ast_parse(source, filename))

    def compiled(tree: ast.AST, mode: str) -> CodeType:
        with shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT):
            code: CodeType = shell.compile(tree, filename, mode)
        if code.co_flags & inspect.CO_COROUTINE:
            raise UsageError(
                f"a cell magic cannot await. Indent it under `with reclaim.{function}():` instead"
            )
        return code

    last: ast.expr = ast.Constant(None, lineno=1, col_offset=0)
    if module.body and isinstance(module.body[-1], ast.Expr):
        last = module.body.pop().value
    return [compiled(module, "exec"), compiled(ast.Expression(last), "eval")]


def run(shell: Any, cell: str, parts: list[CodeType]) -> None:
    """A last expression is displayed, but not kept in ``Out``, where it would hold memory."""
    statements, expression = parts
    exec(statements, shell.user_global_ns, shell.user_ns)
    value = eval(expression, shell.user_global_ns, shell.user_ns)
    if value is not None and not cell.rstrip().endswith(";"):
        display(value)  # type: ignore[no-untyped-call]
