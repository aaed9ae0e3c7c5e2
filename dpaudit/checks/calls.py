"""A check's runs: each one done in the sandbox, and kept in the folder as it finishes."""

import contextlib
import datetime
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dpaudit.core.errors import UserCodeError
from dpaudit.game import folder as folders
from dpaudit.game.progress import progress
from dpaudit.game.sandbox import Calls


@dataclass(frozen=True)
class Call:
    probe: str
    index: int
    records: int = 0
    copies: int = 1
    coordinates: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.probe}-{self.index:06d}"


@dataclass(frozen=True)
class Runner:
    sandbox: Calls
    folder: Path | None
    progress: bool

    def __call__(self, calls: Sequence[Call], label: str = "") -> list[dict[str, np.ndarray]]:
        """The results in order. With a `label`, progress is shown under it."""
        found = {}
        for call in calls:
            if self.folder and (stored := folders.load_block(self.folder, call.name)):
                found[call.name] = stored
        missing = [call for call in calls if call.name not in found]
        with progress(label, len(found), len(calls), self.progress and bool(label)) as advance:
            for call, result in self.sandbox.require(missing):
                if self.folder:
                    folders.save_block(self.folder, call.name, result)
                found[call.name] = result
                advance(1)
        return [found[call.name] for call in calls]


@contextlib.contextmanager
def workspace(out: Path | None, identity: dict[str, Any]) -> Iterator[Path | None]:
    if out is None:
        yield None
        return
    with folders.claimed(out, identity):
        try:
            yield out
        except UserCodeError as error:
            if any(out.glob("blocks/*.npz")):
                raise UserCodeError(
                    f"{error}\nFinished runs are kept: --out {out} resumes."
                ) from None
            (out / folders.MANIFEST).unlink()  # Nothing was done, so the mended code may use it.
            raise


def fresh_folder() -> Path:
    """Never an old one: what the code reads may have changed in ways that we cannot see."""
    return folders.DEFAULT_PARENT / f"check-{datetime.datetime.now():%Y%m%d-%H%M%S-%f}"


def source_digest(target: Any) -> str:
    """Of the code's file and the neighbouring modules that it names, directly or not."""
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
