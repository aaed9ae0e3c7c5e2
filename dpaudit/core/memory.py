"""Refusing, before it is allocated, what cannot fit in memory."""

import contextlib
import ctypes
import functools
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from dpaudit.core.errors import AuditError

_ROOT = Path("/")


def capacity() -> int:
    """The bytes that this process may use: the machine's, or its container's or SLURM job's."""
    return min(psutil.virtual_memory().total, *_control_group_limits(), _slurm_limit())


def available() -> int:
    """The bytes that are left for further processes."""
    return min(psutil.virtual_memory().available, capacity() - psutil.Process().memory_info().rss)


def _control_group_limits() -> Iterator[int]:
    """The limits of this process's control group and those above it, in versions 2 and 1."""
    lines = []
    with contextlib.suppress(OSError):
        lines = (_ROOT / "proc/self/cgroup").read_text().splitlines()
    groups = {line.split(":", 2)[2].lstrip("/") for line in lines} | {""}
    for folder in {above for group in groups for above in (Path(group), *Path(group).parents)}:
        for file in (folder / "memory.max", "memory" / folder / "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # It is absent, or says "max".
                yield int((_ROOT / "sys/fs/cgroup" / file).read_text())


def _slurm_limit() -> int:
    """What the SLURM job asked for. Some clusters enforce that without a control group."""
    whole, each, cores = (
        int(value) if (value := os.environ.get(f"SLURM_{name}", "")).isdecimal() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    return (whole or each * cores) << 20 or sys.maxsize


def require(size: float, key: str, what: str) -> None:
    """Raise if `size` bytes for `what` would not fit. `key` is the setting to blame."""
    if size > 0.8 * capacity():
        raise AuditError(
            f"{key}: {what} would need about {size / 2**30:,.1f} GiB of memory, and this machine "
            f"has {capacity() / 2**30:.1f} GiB for this job, of which dpaudit takes at most 80%."
        )


@functools.cache
def keep_freed() -> None:
    """Have glibc keep up to 256 MB of freed memory, which a step would otherwise fault in again."""
    if platform.libc_ver()[0] == "glibc":
        library, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3
        library.mallopt(trim_threshold, 256 << 20)
        library.mallopt(mmap_threshold, 32 << 20)
