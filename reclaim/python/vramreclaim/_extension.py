"""Attaches the magics and the hooks to a shell, and takes them off again."""

from typing import Any

from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult
from IPython.display import display, publish_display_data

import reclaim
from reclaim import _core
from vramreclaim._completion import complete
from vramreclaim._magics import VramMagics, expand_question


def explain_oom(result: ExecutionResult | None) -> None:
    if result is None or result.error_in_exec is None:
        return
    try:
        note = _core.oom_note(result.error_in_exec)
    except (reclaim.ReclaimError, MemoryError):
        return  # A second traceback would take the place of the one the user wants to debug.
    if note is not None:
        display(note)  # type: ignore[no-untyped-call]


def before_cell(info: ExecutionInfo) -> None:
    _core.before_cell(info)


def after_cell(result: ExecutionResult | None) -> None:
    if result is not None and (line := _core.after_cell(result)):
        publish_display_data({"text/plain": line})  # type: ignore[no-untyped-call]


HOOKS = [
    ("pre_run_cell", before_cell),
    ("post_run_cell", after_cell),
    ("post_run_cell", explain_oom),
]
COMPLETED = ["%vram", "%%vram"]


def load(shell: Any) -> None:
    unload(shell)
    _core.start_recording()
    shell.register_magics(VramMagics(shell))
    for event, hook in HOOKS:
        shell.events.register(event, hook)
    for magic in COMPLETED:
        shell.set_hook("complete_command", complete, str_key=magic)
    shell.input_transformers_cleanup.append(expand_question)
    if "reclaim" not in shell.user_ns:
        shell.push({"reclaim": reclaim}, interactive=False)


def unload(shell: Any) -> None:
    _core.stop_recording()
    for event, hook in HOOKS:
        if hook in shell.events.callbacks[event]:
            shell.events.unregister(event, hook)
    for magic in COMPLETED:
        shell.strdispatchers["complete_command"].strs.pop(magic, None)
    if expand_question in shell.input_transformers_cleanup:
        shell.input_transformers_cleanup.remove(expand_question)
    for table in shell.magics_manager.magics.values():
        table.pop("vram", None)
    magics = shell.magics_manager.registry.pop(VramMagics.__name__, None)
    if magics in shell.configurables:
        shell.configurables.remove(magics)
