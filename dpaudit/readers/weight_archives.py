"""The layouts of torch's and NumPy's files: where their pickles and their tensors' bytes lie."""

import io
import math
import mmap
import re
import struct
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from dpaudit.readers import files, pickles, weight_formats
from dpaudit.readers.pickles import GlobalName, PersistentId

_LEGACY_MARK = 0x1950A86A20F9469CFC6C
_MOST_INFLATION = 100
_STORAGES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "ComplexDouble": torch.complex128,
    "ComplexFloat": torch.complex64,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Bool": torch.bool,
    "QInt32": torch.int32,
    **dict.fromkeys(("Byte", "Untyped", "QInt8", "QUInt8", "QUInt4x2", "QUInt2x4"), torch.uint8),
}


class Storage:
    """The bytes that tensors are views of. They stay in the file until they are used."""

    def __init__(self, raw: Any, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.bytes: Tensor = (
            torch.frombuffer(raw, dtype=torch.uint8) if len(raw) else torch.empty(0).byte()
        )


def most_bytes(path: Path) -> int:
    """How much a file may unfold to, by compression or by tensors that repeat their numbers."""
    return files.MOST_BYTES // 4 + _MOST_INFLATION * path.stat().st_size


def mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def from_zip(path: Path) -> Any:
    """What an NPZ file, or one from torch.save, holds. Each reference's label is its `Storage`."""
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        weight_formats.require_plain_archive(path, names)
        unpacked = sum(member.file_size for member in archive.infolist())
        files.require_at_most(path, unpacked, most_bytes(path), "bytes when unpacked")
        if all(name.endswith(".npy") for name in names):
            return Nested((n.removesuffix(".npy"), from_npy(archive.read(n))) for n in names)
        pickled = [name for name in names if re.fullmatch(r"[^/]*/data\.pkl", name)]
        if len(pickled) != 1:
            raise weight_formats.unsupported(path, "a ZIP archive of files", "Unpack it first.")
        folder, whole = pickled[0].removesuffix("data.pkl"), memoryview(mapped(path))
        if f"{folder}byteorder" in names and archive.read(f"{folder}byteorder") != b"little":
            raise weight_formats.unsupported(path, "big-endian", "Save it as safetensors.")
        saved, references = pickles.parse(io.BytesIO(archive.read(pickled[0])))
        for key, (dtype, users) in _storages(references).items():
            _attach(users, Storage(_member(archive, f"{folder}data/{key}", whole), dtype))
        return saved


class Nested(dict[str, Any]):
    """The members of an archive, in whose names `/` separates levels."""


def from_pickles(raw: mmap.mmap | bytearray) -> Any:
    """What a plain pickle holds, or torch's old format: five pickles, and then the storages."""
    file = raw if isinstance(raw, mmap.mmap) else io.BytesIO(raw)
    saved, _ = pickles.parse(file)
    if not isinstance(saved, int) or saved != _LEGACY_MARK:
        return saved
    _version, _system, (saved, references), (keys, _) = (pickles.parse(file) for _ in range(4))
    storages, start = _storages(references), file.tell()
    for key in keys.elements:
        dtype, users = storages.pop(_key(key))
        size = struct.unpack("<Q", _span(memoryview(raw), start, 8))[0] * dtype.itemsize
        _attach(users, Storage(_span(memoryview(raw), start + 8, size), dtype))
        start += 8 + size
    if storages:
        raise ValueError("it lacks a tensor's numbers")
    return saved


def from_npy(raw: bytes) -> Any:
    """An array, or the pickle that stands for an array of objects."""
    file = io.BytesIO(raw)
    old = npy.read_magic(file) == (1, 0)
    shape, fortran, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        return pickles.parse(file)[0]
    data = _span(memoryview(raw), file.tell(), math.prod(shape) * dtype.itemsize)
    return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")


def _storages(references: list[PersistentId]) -> dict[str, tuple[torch.dtype, list[PersistentId]]]:
    """Each storage's type and the references to it, by its key."""
    found: dict[str, tuple[torch.dtype, list[PersistentId]]] = {}
    for reference in references:
        match reference.label:
            case ("storage", GlobalName(text), key, *_):
                dtype = _STORAGES[text.rpartition(".")[2].removesuffix("Storage")]
                found.setdefault(_key(key), (dtype, []))[1].append(reference)
    return found


def _key(key: Any) -> str:
    if not isinstance(key, str):
        raise ValueError("a storage has no name")
    return key


def _attach(references: list[PersistentId], storage: Storage) -> None:
    for reference in references:
        if all(view is None for view in reference.label[5:]):  # Torch 0.3 had views of storages.
            reference.label = storage


def _member(archive: zipfile.ZipFile, name: str, whole: memoryview) -> memoryview | bytearray:
    member = archive.getinfo(name)
    if member.compress_type != zipfile.ZIP_STORED:
        return bytearray(archive.read(name))
    mark, *lengths = struct.unpack("<4s22xHH", _span(whole, member.header_offset, 30))
    if mark != b"PK\x03\x04":
        raise ValueError(f"{name} is not where its archive says")
    return _span(whole, member.header_offset + 30 + sum(lengths), member.file_size)


def _span(whole: memoryview, start: int, size: int) -> memoryview:
    if not 0 <= start <= start + size <= len(whole):
        raise ValueError("it ends early")
    return whole[start : start + size]
