"""The tensors, arrays and modules that a parsed pickle describes, made from its bytes alone."""

import collections
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpaudit.readers import pickles, weight_archives
from dpaudit.readers.pickles import GlobalName, Object, PersistentId
from dpaudit.readers.weight_archives import Storage

ATTRIBUTES = "__attributes__"
"""The key under which a tensor or a whole module has whatever else was set on it."""
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_REBUILD = re.compile(r"torch\.(?:_utils|_tensor|tensor)\._rebuild_(\w+)")
_NUMPY = re.compile(r"numpy\._?core\.(?:multiarray|numeric)\.(\w+)")
_KINDS = {
    "qtensor": "quantised tensor",
    "sparse_tensor": "sparse tensor",
    "meta_tensor_no_storage": "meta tensor, which has no numbers",
}
_MOST_MODULES = 100_000


@dataclass(frozen=True)
class Unread:
    """Stands for a tensor or other data that the file has, and that cannot be given."""

    kind: str


def value_of(node: Any) -> Any:
    """The tensor, array or module's dict that `node` describes, or else `node`."""
    if isinstance(node, PersistentId) and isinstance(node.label, Storage):
        return _numbers(node.label, node.label.dtype)
    if not isinstance(node, Object):
        return node
    if rebuilt := _REBUILD.fullmatch(node.name):
        return _tensor(rebuilt[1], node.arguments)
    if made := _NUMPY.fullmatch(node.name):
        return _array(made[1], node)
    if node.name == "jax._src.array._reconstruct_array" and len(node.arguments) > 2:
        return _array("_reconstruct", Object(None, state=node.arguments[2]))
    if node.name == "_codecs.encode":
        return pickles.as_bytes(node)
    if node.name == "torch.storage._load_from_bytes":  # How a storage is in a plain pickle.
        return weight_archives.from_pickles(bytearray(pickles.as_bytes(node.arguments[0])))
    if node.name == "torch.nn.parameter.Parameter" and node.arguments:
        return value_of(node.arguments[0])
    if node.name == "collections.OrderedDict" and node.arguments:  # From Python 2.
        return Object(None, items=[tuple(pair.elements) for pair in node.arguments[0].elements])
    return _module(node) if _is_module(node) else node


def attributes_of(node: Any) -> Any:
    """What was set on a tensor, such as Opacus's `grad_sample`."""
    if isinstance(node, Object) and node.name.endswith(("_with_state", "_from_type_v2")):
        return node.arguments[-1]
    return None


def _tensor(kind: str, arguments: Any) -> Any:
    match kind, arguments:
        case "parameter" | "parameter_with_state", (data, *_):
            return value_of(data)
        case "from_type" | "from_type_v2", (maker, _, inner, _):
            return value_of(Object(maker, inner))
        case "device_tensor_from_cpu_tensor" | "device_tensor_from_numpy", (data, *_):
            return value_of(data)
        case "tensor" | "tensor_v2", (source, offset, shape, strides, *rest):
            return _view(source, None, offset, shape, strides, rest[2:])
        case "tensor_v3", (source, offset, shape, strides, _, _, GlobalName(dtype), *rest):
            if dtype in _DTYPES and not dtype.startswith("torch.q"):
                return _view(source, _DTYPES[dtype], offset, shape, strides, rest)
    return Unread(_KINDS.get(kind, "tensor of a special kind"))


def _view(
    source: Any, dtype: torch.dtype | None, offset: Any, shape: Any, strides: Any, flags: list[Any]
) -> Tensor | Unread:
    if isinstance(source, Object):
        source = value_of(source)
    if not isinstance(source, PersistentId) or not isinstance(source.label, Storage):
        return Unread("tensor whose numbers are stored elsewhere")
    numbers = _numbers(source.label, dtype or source.label.dtype)
    if not all(type(n) is int and 0 <= n < 2**62 for n in (offset, *shape, *strides)):
        raise ValueError("a tensor has an impossible shape")
    last = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    if not all(shape):
        return numbers.new_empty(shape)
    if last >= len(numbers):
        raise ValueError("a tensor reaches beyond its numbers")
    view = numbers.as_strided(shape, strides, offset)
    for flag in (flag for flag in flags if isinstance(flag, Object)):
        view = view.conj() if flag.get("conj") else view
        view = torch._neg_view(view) if flag.get("neg") else view
    return view


def _numbers(storage: Storage, dtype: torch.dtype) -> Tensor:
    if not len(storage.bytes):
        return torch.empty(0, dtype=dtype)
    if storage.bytes.data_ptr() % dtype.itemsize:  # The old format does not align its storages.
        storage.bytes = storage.bytes.clone()
    return storage.bytes.view(dtype)


def _array(kind: str, node: Object) -> Any:
    """NumPy's constructors are not safe: `ndarray(shape, "O", buffer)` makes pointers of bytes."""
    axes = None
    match kind, node.arguments, node.state:
        case "scalar", (dtype, data), _:
            shape, order = (), "C"
        case "_frombuffer", (data, dtype, shape, order, *rest), _:
            axes = rest[0] if rest else None
        case "_reconstruct", _, (_, shape, dtype, fortran, data):
            order = "F" if fortran else "C"
        case _:
            return Unread("NumPy value")
    match dtype:
        case Object(arguments=("O4" | "O8", *_)) if isinstance(data, Object):
            return data.elements[0] if shape == () and data.elements else data
        case Object(arguments=(str(code), *_), state=(_, "<" | ">" | "|" | "=" as ends, *_)):
            if re.fullmatch(r"[biufcU][1-9]\d*", code):
                flat = np.frombuffer(pickles.as_bytes(data), ends + code)
                array = flat.reshape(shape, order="F" if order == "F" else "C")
                array = array if axes is None else array.transpose(axes)
                return array.item() if kind == "scalar" else array
    return Unread("NumPy array that is not of numbers")


def _is_module(node: Any) -> bool:
    state = node.state if isinstance(node, Object) else None
    return isinstance(state, Object) and isinstance(state.get("_modules"), Object)


def _module(root: Object) -> dict[str, Any] | Unread:
    """The parameters and buffers of a whole pickled module, named as its state dict has them."""
    state: dict[str, Any] = {}
    others: dict[str, Any] = {}
    waiting = collections.deque([("", root)])
    for _ in range(_MOST_MODULES):
        if not waiting:
            return state | {ATTRIBUTES: others}
        prefix, module = waiting.popleft()
        unsaved = _strings(module.state.get("_non_persistent_buffers_set"))
        for kind, part in _named(module.state):
            if kind == "_modules":
                waiting += [(f"{prefix}{k}.", v) for k, v in _named(part) if _is_module(v)]
            elif kind in ("_parameters", "_buffers"):
                for name, tensor in _named(part):
                    (others if name in unsaved else state)[prefix + name] = tensor
            else:
                others[prefix + kind] = part
        if len(prefix) > 1000 or len(waiting) + len(state) + len(others) > 50 * _MOST_MODULES:
            break
    return Unread("module that contains itself")


def _named(node: Any) -> list[tuple[str, Any]]:
    items = node.items if isinstance(node, Object) else []
    return [(key, value) for key, value in items if isinstance(key, str)]


def _strings(node: Any) -> set[str]:
    """The strings in a set. Before protocol 4 it is written as a call with a list."""
    if isinstance(node, Object) and node.arguments:
        node = node.arguments[0]
    return {x for x in node.elements if isinstance(x, str)} if isinstance(node, Object) else set()
