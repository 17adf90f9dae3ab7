"""Gives a notebook its GPU memory back without a kernel restart."""

from reclaim._core import (
    Holders,
    ReclaimError,
    Report,
    Status,
    __version__,
    free_all,
    holders,
    release,
    scope,
    status,
    track,
)

__all__ = [
    "Holders",
    "ReclaimError",
    "Report",
    "Status",
    "__version__",
    "free_all",
    "holders",
    "release",
    "scope",
    "status",
    "track",
]
