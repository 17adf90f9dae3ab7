"""Gives a notebook its GPU memory back without a kernel restart."""

from reclaim._core import (
    History,
    Holders,
    ReclaimError,
    Report,
    Status,
    __version__,
    allocator_path,
    free_all,
    history,
    holders,
    pluggable_allocator,
    release,
    scope,
    status,
    track,
    use_allocator,
)

__all__ = [
    "History",
    "Holders",
    "ReclaimError",
    "Report",
    "Status",
    "__version__",
    "allocator_path",
    "free_all",
    "history",
    "holders",
    "pluggable_allocator",
    "release",
    "scope",
    "status",
    "track",
    "use_allocator",
]
