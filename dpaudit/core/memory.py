"""Refusing, before it is allocated, what cannot fit in memory."""

import contextlib
from pathlib import Path

import psutil

from dpaudit.core.errors import AuditError


def capacity() -> int:
    """The bytes that this process may use: the machine's, or its container's if that is less."""
    limit = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):
        limit = min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return limit


def require(size: float, key: str, what: str) -> None:
    """Raise if `size` bytes for `what` would not fit. `key` is the setting to blame."""
    if size > 0.8 * capacity():
        raise AuditError(
            f"{key}: {what} would need about {size / 2**30:,.0f} GiB of memory, and this machine "
            f"has {capacity() / 2**30:.0f} GiB."
        )
