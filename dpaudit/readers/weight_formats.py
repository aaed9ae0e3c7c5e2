"""Which format a checkpoint's file has, by what it holds and not by its name."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from dpaudit.core.errors import AuditError

WeightFormat = Literal["safetensors", "zip", "npy", "pickle"]

_SAVE = "Save `model.state_dict()` with torch.save, as safetensors or as NPZ."
_READ: dict[WeightFormat, bytes] = {
    "safetensors": rb"....\0\0\0\0\{",
    "zip": rb"PK\x03\x04|PK\x05\x06",
    "npy": rb"\x93NUMPY",
    "pickle": rb"\x80[\x02-\x05]|L119547037146038801333356L",  # Or torch's mark, in protocol 1.
}
_OTHERS = {
    "HDF5, as Keras writes": rb"\x89HDF",
    "GGUF": rb"GGUF",
    "TensorFlow Lite": rb"....TFL3",
    "ExecuTorch": rb"....ET\d\d",
    "ONNX, or another protocol buffer": rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]",
    "msgpack, as Flax writes": rb"([\x81-\x8f]|\xde..)[\xa1-\xbf\xd9]",
    "a pickle from joblib": rb"\x80[\x02-\x05].*joblib\.numpy_pickle",
}
_PACKED = {
    "compressed with gzip": rb"\x1f\x8b",
    "compressed with bzip2": rb"BZh\d",
    "compressed with xz": rb"\xfd7zXZ",
    "compressed with zstd": rb"\x28\xb5\x2f\xfd",
    "a tar archive": rb".{257}ustar",
}
_ARCHIVES = {
    "TorchScript": r"[^/]*/constants\.pkl",
    "a program from torch.export": r"([^/]*/)?(archive_format|serialized_exported_program\.json)",
    "a torch.package": r"[^/]*/\.data/extern_modules",
    "a Keras archive": r"model\.weights\.h5",
}
_HEAD_BYTES = 1 << 16


def of(path: Path) -> WeightFormat:
    """The file's format, if it is one that can be read."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    found = next((name for name, mark in _READ.items() if re.match(mark, head, re.S)), None)
    if found in (None, "pickle"):
        for marks, remedy in ((_OTHERS, _SAVE), (_PACKED, "Unpack it first.")):
            for kind, mark in marks.items():
                if re.match(mark, head, re.S):
                    raise unsupported(path, kind, remedy)
    if found:
        return found
    if head.startswith(b"version https://git-lfs"):
        raise unsupported(path, "a Git LFS pointer", "Fetch the weights with `git lfs pull`.")
    is_text = not re.search(rb"[\0-\x08\x0e-\x1a]", head) and head[:1].isascii()
    if not head.strip(b"\0") or b"PK\x03".startswith(head) or (len(head) < 9 and not is_text):
        raise damaged(path, "it is empty" if not head.strip(b"\0") else "it ends early")
    raise unsupported(path, "text" if is_text else "not from torch.save, safetensors or NumPy")


def require_plain_archive(path: Path, names: Collection[str]) -> None:
    """Refuse a ZIP archive that holds a program, and not just weights."""
    for kind, mark in _ARCHIVES.items():
        if any(re.fullmatch(mark, name) for name in names):
            raise unsupported(path, kind)


def unsupported(path: object, kind: str, remedy: str = _SAVE) -> AuditError:
    return AuditError(f"{path} has an unsupported format: it is {kind}. {remedy}")


def damaged(path: object, cause: object) -> AuditError:
    return AuditError(
        f"{path} is damaged, and not a whole checkpoint ({str(cause)[:200]}). "
        "Copy or save it again."
    )
