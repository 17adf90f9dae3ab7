"""Attaches the magics and the hooks to a shell, and takes them off again."""

from typing import Any

import reclaim
from reclaim import _core
from vramreclaim._completion import complete
from vramreclaim._hooks import HOOKS
from vramreclaim._magics import VramMagics, expand_question

COMPLETED = ["%vram", "%%vram"]


def load(shell: Any) -> None:
    unload(shell)
    shell.register_magics(VramMagics(shell))
    for event, hook in HOOKS:
        shell.events.register(event, hook)
    for magic in COMPLETED:
        shell.set_hook("complete_command", complete, str_key=magic)
    shell.input_transformers_cleanup.append(expand_question)
    if "reclaim" not in shell.user_ns:
        shell.push({"reclaim": reclaim}, interactive=False)
    _core.on_load()


def unload(shell: Any) -> None:
    _core.on_unload()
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
