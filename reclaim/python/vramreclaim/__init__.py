"""The IPython extension: ``%load_ext vramreclaim``. It re-exports ``reclaim``."""

from __future__ import annotations

from typing import TYPE_CHECKING

from reclaim import *  # noqa: F403
from reclaim import __version__ as __version__

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


def load_ipython_extension(shell: InteractiveShell) -> None:
    from vramreclaim import _extension

    _extension.load(shell)


def unload_ipython_extension(shell: InteractiveShell) -> None:
    from vramreclaim import _extension

    _extension.unload(shell)
