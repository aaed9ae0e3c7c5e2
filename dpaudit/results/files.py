"""The file formats of a stored audit: JSON, CSV and NPZ, each written atomically."""

import contextlib
import io
import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dpaudit.core.errors import AuditError
from dpaudit.results.migration import migrate
from dpaudit.results.schema import FORMAT


def write(path: Path, content: str | bytes) -> None:
    """Write atomically: whatever happens, `path` holds its old content or all of the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise AuditError(
            f"Cannot write {path}: {error.strerror}. Finished work is kept: put that right and "
            "run the same command again."
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    """A stored JSON object, as this release would have written it."""
    try:
        stored = json.loads(path.read_bytes())
        if (version := int(stored["format"])) <= FORMAT:
            return migrate(stored)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise AuditError(f"{path} is damaged, or was not written by dpaudit ({error}).") from None
    raise AuditError(f"{path} has format {version}, from a newer dpaudit. Upgrade to read it.")


def write_columns(
    path: Path, columns: Mapping[str, np.ndarray], constants: Mapping[str, float] | None = None
) -> None:
    """Write a CSV whose numbers read back exactly. `constants` are the same in every row."""
    text, constants = io.StringIO(), constants or {}
    text.write(",".join([*columns, *constants]) + "\n")
    end = "".join(f",{value}" for value in constants.values()) + "\n"
    for start in range(0, max(map(len, columns.values())), 100_000):
        cells = (map(repr, column[start : start + 100_000].tolist()) for column in columns.values())
        text.write(end.join(map(",".join, zip(*cells, strict=True))) + end)
    write(path, text.getvalue())


def read_columns(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The first two columns of a CSV from `write_columns`."""
    try:
        first, second = np.loadtxt(path, delimiter=",", skiprows=1, ndmin=2, usecols=(0, 1)).T
    except (OSError, ValueError) as error:
        raise AuditError(f"{path} is missing or damaged ({error}).") from None
    return first, second


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    write(path, buffer.getvalue())


def read_arrays(path: Path) -> dict[str, np.ndarray] | None:
    """The arrays of an NPZ, or None if it is missing or damaged."""
    try:
        with path.open("rb") as file, np.load(file) as stored:
            return dict(stored)
    except (
        OSError,
        ValueError,
        EOFError,
        TypeError,
        NotImplementedError,
        zipfile.BadZipFile,
        zlib.error,
    ):
        return None
