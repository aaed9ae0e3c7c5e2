"""Opening a user's file as arrays or as a table, by what it holds and not by its name."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from dpaudit.core.errors import AuditError
from dpaudit.readers.columns import Table

MOST_BYTES = 2 << 30


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        if (size := path.stat().st_size) > MOST_BYTES:
            raise AuditError(f"{path} has {size / 2**30:.1f} GiB, over the limit of 2 GiB.")
        if size == 0:
            raise AuditError(f"{path} is empty.")
        yield
    except AuditError:
        raise
    except OSError as error:
        raise AuditError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise AuditError(f"{path} is damaged: {error}.") from None


def read_arrays(path: Path, most_numbers: int = MOST_BYTES // 4) -> dict[str, np.ndarray] | None:
    """The arrays of an NPZ file by name, that of an NPY file by its stem, and otherwise None."""
    with _reading(path), path.open("rb") as file:
        magic = file.read(6)
        file.seek(0)
        if magic == npy.MAGIC_PREFIX:
            return {path.stem: _array(file, str(path), most_numbers)}
        if magic[:1] == b"\x80" and magic[1:2] in b"\x02\x03\x04\x05":
            raise AuditError(f"{path} is a pickle, which could run code. Save it as NPZ or CSV.")
        if magic[:4] not in (b"PK\x03\x04", b"PK\x05\x06"):
            return None
        with zipfile.ZipFile(file) as archive:
            names = archive.namelist()
            if not names or not all(name.endswith(".npy") for name in names):
                raise AuditError(
                    f"{path} is an archive without NumPy arrays. Save it as NPZ or CSV."
                )
            return {
                n[:-4]: _array(archive.open(n), f"{path}: {n[:-4]}", most_numbers) for n in names
            }


def _array(file: IO[bytes], source: str, most_numbers: int) -> np.ndarray:
    """The header is checked first, so that a refusal costs no time or memory."""
    old = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise AuditError(
            f"{source} holds pickled objects, which could run code. Save plain numeric arrays."
        )
    if math.prod(shape) > most_numbers or math.prod(shape) * dtype.itemsize > MOST_BYTES:
        raise AuditError(
            f"{source} has the shape {shape}, over the limit of {most_numbers:,} numbers."
        )
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def read_table(
    path: Path, most_rows: int, decimal: str | None = None, one_column: bool = False
) -> Table:
    """A delimited text file or JSON Lines, in any common encoding."""
    from dpaudit.readers import text  # Pandas is slow to import, and arrays do not need it.

    with _reading(path):
        return text.read(path, most_rows, decimal, one_column)
