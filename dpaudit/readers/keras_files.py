"""The arrays in a file that Keras saved. They are read with h5py, which comes with Keras."""

import io
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

SUFFIXES = (".keras", ".h5")


def arrays(path: Path) -> dict[str, np.ndarray]:
    """By their paths in the file."""
    import h5py

    found: dict[str, np.ndarray] = {}

    def visit(name: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset) and node.dtype.kind in "biufV" and not node.external:
            found[name] = np.asarray(node)

    source: Any = path
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            source = io.BytesIO(archive.read("model.weights.h5"))
    with h5py.File(source, "r") as file:
        file.visititems(visit)
    return found
