"""Opening a user's file as text, as arrays or as a table, by what it holds and not by its name."""

import contextlib
import gzip
import math
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from dpaudit.core.errors import AuditError

MOST_BYTES = 2 << 30
MOST_CELLS = MOST_BYTES // 8
LONGEST_LINE = 64 << 20
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_REFUSED = {
    **{b"\x80" + bytes([protocol]): "a pickle, which could run code" for protocol in range(2, 6)},
    b"\x89HDF": "an HDF5 file",
    b"\xd0\xcf\x11\xe0": "an old Excel file (xls)",
    b"ARROW1": "a Feather file",
    b"MATLAB ": "a MATLAB file",
    b"SQLite format": "an SQLite database",
    b"BZh9": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}
_WORKBOOK = "xl/workbook.xml"
FORMATS = "Save it as CSV, JSON, Parquet, xlsx, NPY or NPZ."


@contextlib.contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """The file, with any failure to read it as an `AuditError`."""
    try:
        if (size := path.stat().st_size) > MOST_BYTES:
            raise AuditError(f"{path} has {size / 2**30:.1f} GiB, over the limit of 2 GiB.")
        with path.open("rb") as file:
            if not (head := file.peek(16)):
                raise AuditError(f"{path} is empty.")
            for mark, kind in _REFUSED.items():
                if head.startswith(mark):
                    raise AuditError(f"{path} is {kind}. {FORMATS}")
            yield file
    except AuditError:
        raise
    except OSError as error:
        raise AuditError(f"Cannot read {path}: {error.strerror or error}.") from None
    except RecursionError:
        raise AuditError(f"{path} is nested too deeply.") from None
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise AuditError(f"{path} is damaged: {error}.") from None


def starts_with(file: IO[bytes], mark: bytes) -> bool:
    head = file.read(len(mark))
    file.seek(0)
    return head == mark


def require_workbook(paths: Iterable[Path], option: str) -> None:
    """Refuse the name of a sheet, which was given as `option`, if no file has sheets."""
    for path in paths:
        with opened(path) as file:
            if starts_with(file, b"PK\x03\x04") and _WORKBOOK in zipfile.ZipFile(file).namelist():
                return
    raise AuditError(f"{option}: only an xlsx workbook has sheets, and none was given.")


def require_at_most(path: object, count: int, most: int, what: str) -> None:
    if count > most:
        raise AuditError(f"{path} has more than the limit of {most:,} {what}.")


def decoded(raw: bytes, path: Path) -> str:
    """The text of a file in Unicode or Windows-1252, with plain line ends."""
    import charset_normalizer

    matches = charset_normalizer.from_bytes(raw, cp_isolation=_ENCODINGS, threshold=10)
    # Its own ranking is made for prose, and takes a table with a lone accent for UTF-16.
    ranked = sorted(matches, key=lambda one: (one.encoding != "utf_8", one.encoding != "cp1252"))
    # Any bytes can pass for UTF-16, but then they give no line ends.
    texts = (
        str(one)
        for one in ranked
        if one.bom or b"\0" not in raw or re.search(r"[\r\n]|\A[ -~]*\Z", str(one))
    )
    if (text := next((one for one in texts if "\0" not in one), None)) is None:
        raise AuditError(f"{path} is not text in Unicode or Windows-1252. {FORMATS}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(file: IO[bytes], path: Path, most_lines: int) -> str:
    """The text of a plain or gzipped file. It is measured first, so a refusal needs no memory."""
    is_packed = starts_with(file, b"\x1f\x8b")
    source, most = (gzip.open(file), MOST_BYTES // 4) if is_packed else (file, MOST_BYTES)  # noqa: SIM115
    lines = run = 0
    while piece := source.read(1 << 20):
        ends = piece.count(b"\n") or piece.count(b"\r")
        lines, run = lines + ends, 0 if ends else run + len(piece)
        require_at_most(path, source.tell(), most, "bytes of text")
        require_at_most(path, run, LONGEST_LINE, "bytes in one line")
        require_at_most(path, lines - 100, most_lines, "rows")
    source.seek(0)
    return decoded(source.read(), path)


def read_arrays(path: Path, most_numbers: int = MOST_BYTES // 4) -> dict[str, np.ndarray] | None:
    """The arrays of an NPZ file by name, that of an NPY file by its stem, and otherwise None.

    All their headers are checked first, so that a refusal costs no time or memory.
    """
    with opened(path) as file:
        parts = {path.stem: file}
        if starts_with(file, b"PK\x03\x04") or starts_with(file, b"PK\x05\x06"):
            names = (archive := zipfile.ZipFile(file)).namelist()
            if _WORKBOOK in names:
                return None
            if not names or not all(name.endswith(".npy") for name in names):
                raise AuditError(f"{path} is a ZIP archive without NumPy arrays. {FORMATS}")
            require_at_most(path, len(names), 10_000, "arrays")
            parts = {name.removesuffix(".npy"): archive.open(name) for name in names}
        elif not starts_with(file, npy.MAGIC_PREFIX):
            return None
        numbers = size = 0
        for part in parts.values():
            old = npy.read_magic(part) == (1, 0)
            shape, _, kind = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(part)
            if kind.hasobject:
                raise AuditError(f"{path} holds pickled objects, which could run code. {FORMATS}")
            numbers, size = numbers + math.prod(shape), size + math.prod(shape) * kind.itemsize
            require_at_most(path, numbers, most_numbers, "numbers")
            require_at_most(path, size, MOST_BYTES, "bytes of arrays")
            part.seek(0)
        return {name: npy.read_array(part, allow_pickle=False) for name, part in parts.items()}
