"""Runs the body of a cell magic."""

import ast
import inspect
from types import CodeType
from typing import Any

from IPython.core.error import UsageError
from IPython.display import display

from reclaim import Report, _core


def run_in_scope(shell: Any, cell: str, keep: list[str] | None) -> Report | None:
    """Runs ``cell`` among the user's names. A last expression is displayed, but not kept in
    ``Out``, where it would hold the memory that the scope is about to free."""
    source = shell.transform_cell(cell)
    filename = shell.compile.cache(source)
    module = shell.transform_ast(shell.compile.ast_parse(source, filename))

    def compiled(tree: ast.AST, mode: str) -> CodeType:
        with shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT):
            code: CodeType = shell.compile(tree, filename, mode)
        if code.co_flags & inspect.CO_COROUTINE:
            raise UsageError(
                "a cell magic cannot await. Indent the cell under `with reclaim.scope():` instead"
            )
        return code

    last: ast.expr = ast.Constant(None, lineno=1, col_offset=0)
    if module.body and isinstance(module.body[-1], ast.Expr):
        last = module.body.pop().value
    statements, expression = compiled(module, "exec"), compiled(ast.Expression(last), "eval")
    with _core.cell_scope(keep, [statements, expression]) as block:
        exec(statements, shell.user_global_ns, shell.user_ns)
        value = eval(expression, shell.user_global_ns, shell.user_ns)
        if value is not None and not source.rstrip().endswith(";"):
            display(value)  # type: ignore[no-untyped-call]
        del value
    return block.report
