"""The entries of a file that the script wrote, and which of them are weights."""

import contextlib
import re
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dpaudit.core.errors import AuditError
from dpaudit.readers import flattening, keras_files, weight_entries, weight_files
from dpaudit.tracing.watch import memory

_NO_WEIGHTS = re.compile(r"(^|/)_?(optimizer|\w*metrics|loss_tracker)\w*/")
_FIGURES = (".png", ".jpg", ".jpeg", ".pdf", ".gif", ".db", ".sqlite", ".log")


def read(path: Path) -> tuple[dict[str, Any], dict[str, dict[str, Tensor]]]:
    """Its entries by path, and its state dicts. Both are empty if its format is unknown."""
    with contextlib.suppress(AuditError):
        entries = weight_files.contents(path) if path.suffix != ".json" else {}
        return entries, weight_entries.weights(entries)
    # The library that wrote any other format is loaded, and can read it.
    for library, reader in (("h5py", _of_keras), ("flax.serialization", _of_flax)):
        with contextlib.suppress(OSError, ValueError, KeyError):
            if library in sys.modules and (entries := reader(sys.modules[library], path)):
                tensors = {key: one for key, one in entries.items() if isinstance(one, Tensor)}
                return entries, {
                    "": {k: v for k, v in tensors.items() if not _NO_WEIGHTS.search(k)}
                }
    return {}, {}


def is_binary(path: Path) -> bool:
    with path.open("rb") as file:
        is_figure = path.suffix.lower() in _FIGURES or "tfevents" in path.name
        return not is_figure and b"\0" in file.read(1 << 16)


def _of_keras(_: Any, path: Path) -> dict[str, Any]:
    return {
        name: torch.from_numpy(
            values if memory.is_numeric(values) else values.reshape(-1).view("u1")
        )
        for name, values in keras_files.arrays(path).items()
    }


def _of_flax(serialization: Any, path: Path) -> dict[str, Any]:
    saved = serialization.msgpack_restore(path.read_bytes())
    return flattening.flat(saved, path.stat().st_size) if isinstance(saved, dict) else {}
