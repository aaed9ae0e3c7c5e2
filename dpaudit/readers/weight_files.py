"""The files of a checkpoint, and the shards that an index lists. Nothing in them is executed."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from dpaudit.core.errors import AuditError
from dpaudit.readers import flattening, weight_archives, weight_entries, weight_formats

PRETRAINED = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")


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


def contents(path: Path) -> dict[str, Any]:
    """Every tensor, number and string of a checkpoint, under a path such as `model/fc.weight`.

    A path joins the keys of dicts, the positions in lists and the attributes of objects. In a key,
    `%` and `/` are written `%25` and `%2F`. Arrays become tensors, and a tensor that cannot be
    read, such as a sparse one, an `Unread`. The values are copies, so the file may change later.
    `weight_entries.weights` tells which of the entries are weights.
    """
    file = locate(path)
    with _reading(file):
        return _copied(_entries(file, ""))


def read(path: Path, only: str) -> dict[str, Tensor]:
    """The tensors whose keys contain `only`, of the one state dict in a file or an index."""
    with _reading(path):
        entries = _entries(path, only)
        state = _top(entries, path) if _is_index(path) else weight_entries.only_state(entries, path)
        return _copied({key: tensor for key, tensor in state.items() if only in key})


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except AuditError:
        raise
    except MemoryError:
        raise AuditError(f"Cannot read {path}: it does not fit in memory.") from None
    except OSError as error:
        raise AuditError(
            f"Cannot read {error.filename or path}: {error.strerror or error}."
        ) from None
    except Exception as error:  # Each library has its own errors for a damaged file.
        raise weight_formats.damaged(path, error) from None


def _is_index(path: Path) -> bool:
    return path.suffix == ".json"


def _entries(path: Path, only: str) -> dict[str, Any]:
    """The contents, with tensors that are still in the file. `only` spares an index's shards."""
    return _shards(path, only) if _is_index(path) else _file(path)


def _top(entries: dict[str, Any], origin: Path) -> dict[str, Tensor]:
    top = {flattening.split(path)[1]: value for path, value in entries.items() if "/" not in path}
    return weight_entries.tensors_of(top, origin)


def _shards(index: Path, only: str) -> dict[str, Any]:
    saved = json.loads(index.read_bytes())
    if not isinstance(saved, dict) or not (listed := saved.get("weight_map")):
        raise weight_formats.unsupported(
            index, "JSON, and not an index of shards", "Give the checkpoint's file or folder."
        )
    entries: dict[str, Any] = {}
    for name in sorted({name for key, name in listed.items() if only in key}):
        # By name and not by `resolve`, because the hub's cache links to files outside the folder.
        if Path(name).anchor or ".." in Path(name).parts:
            raise AuditError(f"{index} names a shard outside its folder, {name!r}. Save it again.")
        with _reading(index.parent / name):
            shard = _file(index.parent / name)
        keys = _top(shard, index.parent / name).keys()
        if odd := [k for k in keys ^ {k for k in listed if listed[k] == name} if only in k]:
            raise AuditError(f"{index} and {name} disagree about {min(odd)!r}. Save them again.")
        entries |= shard
    return entries


def _file(path: Path) -> dict[str, Any]:
    return flattening.flat(_saved(path), weight_archives.most_bytes(path))


def _saved(path: Path) -> Any:
    match weight_formats.of(path):
        case "zip":
            return weight_archives.from_zip(path)
        case "pickle":
            return weight_archives.from_pickles(weight_archives.mapped(path))
        case "npy":
            return weight_archives.from_npy(path.read_bytes())
    with safe_open(path, "pt") as saved:
        keys = saved.keys()
        return {key: saved.get_tensor(key) for key in keys} | {"__metadata__": saved.metadata()}


def _copied(entries: dict[str, Any]) -> dict[str, Any]:
    """`entries` with tensors of their own. Those that were tied still are."""
    tensors = {_view(value): value for value in entries.values() if isinstance(value, Tensor)}
    copies = {view: tensor.clone() for view, tensor in tensors.items()}
    return {k: copies[_view(v)] if isinstance(v, Tensor) else v for k, v in entries.items()}


def _view(x: Tensor) -> tuple[Any, ...]:
    return x.data_ptr(), x.dtype, x.shape, x.stride(), x.is_conj(), x.is_neg()
