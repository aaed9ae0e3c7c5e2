"""Recognising the user's code again, so that a check resumes only its own runs."""

import contextlib
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dpaudit.core.errors import AuditError


def of(code: str | Callable[..., Any]) -> tuple[str, str]:
    """The name and the digest of a function, or of `file.py:name`."""
    if not isinstance(code, str):
        return getattr(code, "__name__", "train"), _digest(code)
    if not (path := Path(code.rpartition(":")[0]).resolve()).is_file():
        raise AuditError(f"check: there is no file {str(path)!r}.")
    return code, _digest(path)


def _digest(target: Any) -> str:
    """A digest of the code's file and the neighbouring modules that it names, directly or not."""
    digest = hashlib.sha256(getattr(target, "__qualname__", "").encode())
    if not isinstance(target, Path):
        with contextlib.suppress(OSError, TypeError):
            digest.update(inspect.getsource(target).encode())
        digest.update(repr((getattr(target, "args", 0), getattr(target, "keywords", 0))).encode())
        digest.update(
            repr([c.cell_contents for c in getattr(target, "__closure__", None) or ()]).encode()
        )
        module = sys.modules.get(getattr(getattr(target, "func", target), "__module__", ""))
        target = Path(getattr(module, "__file__", None) or "")
    if not target.is_file() or target.is_relative_to(sysconfig.get_path("purelib")):
        return digest.hexdigest()
    neighbours, queue = {p.stem.encode(): p for p in sorted(target.parent.glob("*.py"))}, [target]
    while queue:
        digest.update(source := queue.pop().read_bytes())
        queue += [
            neighbours.pop(stem)
            for stem in list(neighbours)
            if b"import " + stem in source or b"from " + stem in source
        ]
    return digest.hexdigest()
