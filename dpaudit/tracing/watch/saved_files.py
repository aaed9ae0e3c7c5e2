"""The entries of a file that the script wrote, and which of them are weights."""

import contextlib
import io
import re
import sys
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpaudit.core.errors import AuditError
from dpaudit.readers import flattening, weight_entries, weight_files
from dpaudit.tracing.watch import memory

_KERAS_WEIGHTS = "model.weights.h5"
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


def _of_keras(h5py: Any, path: Path) -> dict[str, Any]:
    entries: dict[str, Any] = {}

    def visit(name: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset) and (values := np.asarray(node)).dtype.kind in "biufV":
            is_plain = memory.is_numeric(values)
            entries[name] = torch.from_numpy(values if is_plain else values.reshape(-1).view("u1"))

    source: Any = path
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            source = io.BytesIO(archive.read(_KERAS_WEIGHTS))
    with h5py.File(source, "r") as file:
        file.visititems(visit)
    return entries


def _of_flax(serialization: Any, path: Path) -> dict[str, Any]:
    saved = serialization.msgpack_restore(path.read_bytes())
    return flattening.flat(saved, path.stat().st_size) if isinstance(saved, dict) else {}
