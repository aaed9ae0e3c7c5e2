"""The secret record of which canaries were planted, kept from training until the audit."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dpaudit.core.errors import AuditError
from dpaudit.readers.files import read_arrays

_FORMAT = 1


@dataclass(frozen=True)
class Manifest:
    settings: dict[str, Any]
    """The kind, the count, and the size of the data set that they were planted in."""
    inputs: np.ndarray
    """[canaries, ...]"""
    labels: np.ndarray
    member: np.ndarray
    removed: np.ndarray
    """The records that were taken out of the data set to be made into canaries."""

    def save(self, path: Path) -> None:
        """Readable by its owner alone, and never over another file."""
        header = np.array(json.dumps({"format": _FORMAT, **self.settings}))
        arrays = {name: value for name, value in vars(self).items() if name != "settings"}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                np.savez_compressed(file, header=header, **arrays)
        except OSError as error:
            raise AuditError(f"manifest: cannot write {path}: {error.strerror}.") from None

    @classmethod
    def load(cls, path: Path) -> "Manifest":
        arrays = read_arrays(path) or {}
        try:
            settings = json.loads(str(arrays.pop("header")))
            version, manifest = settings.pop("format"), cls(settings, **arrays)
        except (KeyError, TypeError, ValueError):
            raise AuditError(f"{path} is not a manifest written by dpaudit.plant.") from None
        if version > _FORMAT:
            raise AuditError(f"{path} is from a newer dpaudit. Upgrade to read it.")
        return manifest
