"""The secret record of what was planted, kept from training until the audit."""

import contextlib
import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from dpaudit.core.errors import AuditError
from dpaudit.readers.files import read_arrays

_FORMAT = 2
"""Each format has only added kinds and settings, so an earlier one loads as it is."""


@dataclass(frozen=True)
class Manifest:
    settings: dict[str, Any]
    """The kind, the count, the size of the data set, and whatever else its kind records."""
    inputs: np.ndarray
    """[canaries, ...], or for the gauge [1, ...], since its records are all alike."""
    labels: np.ndarray
    """[canaries]: their class indices. The gauge has none."""
    member: np.ndarray
    """The secret fair coins: each canary's membership, or whether each gauge sign is positive."""
    removed: np.ndarray
    """The records that were taken out of the data set to be made into canaries."""

    @property
    def signs(self) -> np.ndarray:
        return np.where(self.member, 1.0, -1.0)

    def offer(self, path: Path) -> None:
        """Write it for its owner alone to read, unless another process has written one first."""
        header = np.array(json.dumps({"format": _FORMAT, **self.settings}))
        arrays = {name: value for name, value in vars(self).items() if name != "settings"}
        lock = path.with_name(f".{path.name}.lock")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(lock):
                if not path.exists():
                    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                        np.savez_compressed(file, header=header, **arrays)
                    os.replace(file.name, path)
        except OSError as error:
            raise AuditError(f"manifest: cannot write {path}: {error.strerror}.") from None
        with contextlib.suppress(OSError):  # Nobody needs the lock once the file is there.
            lock.unlink()

    @classmethod
    def load(cls, path: Path) -> "Manifest":
        arrays = read_arrays(path) or {}
        try:
            settings = json.loads(str(arrays.pop("header")))
            if settings.pop("format") <= _FORMAT:
                return cls(settings, **arrays)
        except (KeyError, TypeError, ValueError):
            raise AuditError(f"{path} is not a manifest written by dpaudit.plant.") from None
        raise AuditError(f"{path} is from a newer dpaudit. Upgrade to read it.")
