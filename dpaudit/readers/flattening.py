"""Nested dicts, lists and objects as one dict, whose keys are paths such as `model/fc.weight`."""

import collections
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpaudit.readers import pickled_values
from dpaudit.readers.pickled_values import ATTRIBUTES, Unread
from dpaudit.readers.pickles import Object
from dpaudit.readers.weight_archives import Nested

# These keep the work in proportion to the file, however its objects refer to each other.
_MOST_DEPTH = 64
_MOST_VISITS = 8
_MOST_LETTERS = 1 << 30


def flat(saved: Any, most_bytes: float = math.inf) -> dict[str, Any]:
    """Every tensor, number and string in `saved`. An array of numbers becomes a tensor."""
    found: dict[str, Any] = {}
    made: dict[int, tuple[Any, Any]] = {}  # It holds each node, so that no other gets its id.
    visits: collections.Counter[int] = collections.Counter()
    waiting: collections.deque[tuple[str, Any, tuple[int, ...]]]
    waiting, letters = collections.deque([("", saved, ())]), 0
    while waiting:
        path, node, above = waiting.popleft()
        if isinstance(node, bool | int | float | complex | str):
            found[path] = node
            continue
        if id(node) not in made:
            made[id(node)] = node, _plain(node)
            if (most_bytes := most_bytes - _bytes(made[id(node)][1])) < 0:
                raise ValueError("its tensors are far larger than the file")
        value = made[id(node)][1]
        children: Iterable[tuple[str, Any]] = _children(value)
        if isinstance(value, Tensor | Unread | bool | int | float | complex | str):
            found[path] = value
            attributes = pickled_values.attributes_of(node)
            children = [] if attributes is None else [(ATTRIBUTES, attributes)]
        if id(node) in above or visits[id(node)] >= _MOST_VISITS:
            continue
        if len(above) == _MOST_DEPTH:
            found.setdefault(path, Unread("value that is nested too deeply"))
            continue
        visits[id(node)] += 1
        above = (*above, id(node))
        for key, child in children:
            waiting.append((f"{path}/{key}" if path else key, child, above))
            if (letters := letters + len(path) + len(key)) > _MOST_LETTERS:
                raise ValueError("its keys are too long")
    return found


def split(path: str) -> tuple[str, str]:
    """The path of the dict that has this entry, and the entry's own key in it."""
    place, _, key = path.rpartition("/")
    return place, key.replace("%2F", "/").replace("%25", "%")


def _plain(node: Any) -> Any:
    value = pickled_values.value_of(node)
    if value is not node and isinstance(value, Object):  # The one object in an array.
        value = pickled_values.value_of(value)
    if isinstance(value, nn.Module):
        return value.state_dict()
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind == "U":
        return value.tolist()
    if value.dtype.kind not in "biufc" or value.dtype.char in "gG":
        return Unread(f"NumPy array of {value.dtype.name}")
    return torch.from_numpy(value.astype(value.dtype.newbyteorder("=").str, order="C"))


def _bytes(value: Any) -> int:
    if isinstance(value, Tensor):
        return value.numel() * value.element_size()
    return len(value) if isinstance(value, bytes) else 0


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Nested):
        yield from value.items()
        return
    used: set[str] = set()
    for index, (key, child) in enumerate(_items(value)):
        name = str(key) if isinstance(key, str | int | float) and key != "" else f"#{index}"
        name = name.replace("%", "%25").replace("/", "%2F")
        while name in used:  # Such as 1 and "1".
            name += f"#{index}"
        used.add(name)
        yield name, child


def _items(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from enumerate(value)
    elif isinstance(value, Object):
        yield from value.items
        yield from enumerate(value.elements)
        if value.items and value.name == "collections.OrderedDict":
            return  # Its state is torch's note of its layers' versions.
        if isinstance(value.arguments, tuple):
            yield from enumerate(value.arguments)
        if isinstance(value.state, Object) and value.state.maker is None and value.state.items:
            yield from value.state.items
        elif value.state is not None:
            yield "__state__", value.state
