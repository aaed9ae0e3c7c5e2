"""The files of a checkpoint: safetensors, torch's pickles, and the shards that an index lists."""

import contextlib
import json
import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, serialization
from torch.torch_version import TorchVersion

from dpaudit.core.errors import AuditError

PRETRAINED = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
_NESTS = ("state_dict", "model_state_dict", "module_state_dict", "model")


def locate(path: Path) -> Path:
    """The file at `path`, or the one file of weights, or index, in the folder at `path`."""
    if not path.is_dir():
        return path
    found = [name for name in PRETRAINED + ADAPTERS if (path / name).exists()]
    if not found:
        raise AuditError(
            f"{path} has none of {', '.join(PRETRAINED + ADAPTERS)}. Give the checkpoint's file."
        )
    if len(found) > 1:
        raise AuditError(f"{path} has both {found[0]} and {found[1]}. Give the path of one.")
    return path / found[0]


def read(path: Path, only: str) -> dict[str, Tensor]:
    """The tensors in a file or an index whose keys contain `only`."""
    try:
        return _read_shards(path, only) if path.suffix == ".json" else _read_file(path, only)
    except AuditError:
        raise
    except OSError as error:
        raise AuditError(
            f"Cannot read {error.filename or path}: {error.strerror or error}."
        ) from None
    except Exception as error:  # Each library has its own errors for a damaged file.
        raise AuditError(
            f"{path} is not a whole checkpoint ({error}). Copy or save it again."
        ) from None


def tensors_in(saved: Any, only: str, origin: object) -> dict[str, Tensor]:
    """The tensors of the state dict that `saved` is, or that it holds under a usual name."""
    states = dict(_state_dicts(saved, ""))
    if not states:
        raise AuditError(f"{origin} holds no state dict. Save `model.state_dict()`.")
    if len(states) > 1:
        raise AuditError(
            f"{origin} holds several state dicts: {', '.join(states)}. Save the one to audit alone."
        )
    (state,) = states.values()
    return {k: v.detach().cpu() for k, v in state.items() if isinstance(v, Tensor) and only in k}


def _state_dicts(saved: Any, place: str) -> list[tuple[str, Mapping[str, Any]]]:
    if not isinstance(saved, Mapping):
        return []
    nested = [found for key in _NESTS for found in _state_dicts(saved.get(key), f"{place}[{key}]")]
    if not nested and any(isinstance(value, Tensor) for value in saved.values()):
        return [(place, saved)]
    return nested


def _read_shards(index: Path, only: str) -> dict[str, Tensor]:
    listed = json.loads(index.read_bytes()).get("weight_map")
    if not listed:
        raise AuditError(f"{index} is not an index of shards. Give the checkpoint's folder.")
    state: dict[str, Tensor] = {}
    for name in sorted({name for key, name in listed.items() if only in key}):
        # By name and not by `resolve`, because the hub's cache links to files outside the folder.
        if Path(name).anchor or ".." in Path(name).parts:
            raise AuditError(f"{index} names a shard outside its folder, {name!r}. Save it again.")
        shard = _read_file(index.parent / name, only)
        if odd := shard.keys() ^ {key for key in listed if listed[key] == name and only in key}:
            raise AuditError(f"{index} and {name} disagree about {min(odd)!r}. Save them again.")
        state |= shard
    return state


def _read_file(path: Path, only: str) -> dict[str, Tensor]:
    with path.open("rb") as file:
        start = file.read(9)
    is_zip = start.startswith(b"PK\x03\x04")
    if start[8:] == b"{":
        with safe_open(path, "pt") as saved:
            keys = saved.keys()
            return {key: saved.get_tensor(key) for key in keys if only in key}
    if not is_zip and not start.startswith(pickle.PROTO):
        raise AuditError(
            f"{path} is not a whole checkpoint: it is neither safetensors nor from torch.save. "
            "Copy or save it again."
        )
    if not only:
        return tensors_in(_unpickle(path, mmap=False), only, path)
    mapped = tensors_in(_unpickle(path, mmap=is_zip), only, path)
    return {key: tensor.clone() for key, tensor in mapped.items()}


def _unpickle(path: Path, mmap: bool) -> Any:
    if TorchVersion(torch.__version__) < "2.10":
        raise AuditError(
            f"{path} is a pickle, and torch {torch.__version__} cannot read one safely "
            "(CVE-2026-24747). Save the weights as safetensors, or upgrade to torch 2.10 or later."
        )
    try:
        with _skipping_numpy():
            return torch.load(path, "cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        named = re.search(r"(?:GLOBAL|NumPy's) (\S+)", str(error))
        cause = f" (it refers to `{named[1]}`)" if named else ""
        raise AuditError(
            f"{path} is not plain weights{cause}, and loading anything else could run code. Save "
            "`model.state_dict()`, with torch.save or as safetensors."
        ) from None


class _Skipped:
    """A stand-in for a NumPy value beside the weights, such as an epsilon. It keeps nothing.

    NumPy's own constructors are not safe: `ndarray(shape, "O", buffer)` makes pointers of bytes.
    """

    def __init__(self, *arguments: Any) -> None:
        if arguments[:1] in (("O4",), ("O8",)):
            raise pickle.UnpicklingError("NumPy's numpy.object_ is not allowed")

    def __setstate__(self, state: Any) -> None:
        pass


@contextlib.contextmanager
def _skipping_numpy() -> Iterator[None]:
    """Allow the names of NumPy's values, and none that other code in this process has allowed."""
    names = ["numpy.dtype", "numpy.ndarray"]
    for core in ("numpy.core", "numpy._core"):  # NumPy 1 and 2.
        names += [f"{core}.multiarray.scalar", f"{core}.multiarray._reconstruct"]
    others = serialization.get_safe_globals()
    serialization.clear_safe_globals()
    try:
        with serialization.safe_globals([(_Skipped, name) for name in names]):
            yield
    finally:
        serialization.add_safe_globals(others)
