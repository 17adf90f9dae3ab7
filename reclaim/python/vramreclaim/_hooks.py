"""What runs around every cell."""

import sys

from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult
from IPython.display import display, publish_display_data

from reclaim import ReclaimError, _core


def start_cell(info: ExecutionInfo) -> None:
    _core.before_cell(info)


def record_cell(result: ExecutionResult | None) -> None:
    if result is not None and (line := _core.after_cell(result)):
        publish_display_data({"text/plain": line})  # type: ignore[no-untyped-call]


class OomExplainer:
    """Puts a note under the traceback of an out-of-memory error."""

    def __init__(self) -> None:
        # Only the id: the error itself would keep its memory.
        self.explained = id(vars(sys).get("last_value"))

    def __call__(self, result: ExecutionResult | None) -> None:
        # Some magics, such as IPython 7's %%time, show an error without raising it.
        shown = vars(sys).get("last_value")
        is_new, self.explained = id(shown) != self.explained, id(shown)
        error = result.error_in_exec if result is not None else None
        if error is None and is_new:
            error = shown
        if error is None:
            return
        try:
            note = _core.oom_note(error)
        except (ReclaimError, MemoryError):
            return  # A second traceback would take the place of the one the user wants to debug.
        if note is not None:
            display(note)  # type: ignore[no-untyped-call]


HOOKS = [
    ("pre_run_cell", start_cell),
    ("post_run_cell", record_cell),
    ("post_run_cell", OomExplainer()),
]
