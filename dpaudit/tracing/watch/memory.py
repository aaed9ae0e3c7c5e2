"""NumPy's arrays as tensors over the same memory, so that the watch on torch serves them too."""

import collections
import warnings
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpaudit.tracing.watch import labels
from dpaudit.tracing.watch.labels import Label, Note

from_numpy = torch.from_numpy
"""Torch's own, which knows of no notes."""
_TYPES = frozenset("?bBhilqefd")
_REMEMBERED, _SAMPLED = 20_000, 32
_notes: dict[int, tuple[weakref.ref[np.ndarray], Note]] = {}
_latest: collections.deque[weakref.ref[np.ndarray]] = collections.deque(maxlen=128)
_lasting: collections.deque[weakref.ref[np.ndarray]] = collections.deque(maxlen=128)
_remembered: collections.OrderedDict[Any, Label] = collections.OrderedDict()


def is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.char in _TYPES and value.dtype.isnative


def _owner(array: np.ndarray) -> np.ndarray | Tensor:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array.base if isinstance(array.base, Tensor) else array


def peek(array: np.ndarray) -> Note | None:
    if isinstance(owner := _owner(array), Tensor):
        return labels.peek(owner)
    return _notes.get(id(owner), (None, None))[1]


def note_of(array: np.ndarray) -> Note:
    if isinstance(owner := _owner(array), Tensor):
        return labels.note_of(owner)
    if (key := id(owner)) not in _notes:
        _notes[key] = weakref.ref(owner, lambda _: _notes.pop(key, None)), Note()
        _notes[key][1].origin = _notes[key][0]
    return _notes[key][1]


def label_of(array: np.ndarray) -> Label | None:
    return note.label if (note := peek(array)) else None


def shadow(array: np.ndarray) -> Tensor | None:
    """A tensor with the array's memory and note, if torch can lay it out. The watch is busy."""
    if not is_numeric(array) or any(s < 0 or s % array.itemsize for s in array.strides):
        return None
    if isinstance(owner := _owner(array), Tensor):
        whole, start = owner.detach(), owner.untyped_storage().data_ptr()
    elif owner.flags.forc and owner.dtype == array.dtype and owner.size:
        with warnings.catch_warnings(action="ignore"):  # Read-only memory is not written to.
            whole = from_numpy(np.asarray(owner).reshape(-1, order="A"))
        labels.attach(whole, note_of(array))
        start = whole.data_ptr()
    else:
        return None
    offset = (array.__array_interface__["data"][0] - start) // array.itemsize
    if whole.itemsize != array.itemsize or offset < 0:
        return None
    return whole.as_strided(array.shape, [s // array.itemsize for s in array.strides], offset)


def seen(array: np.ndarray, is_lasting: bool = False) -> None:
    """Keep a followed array in mind, as a library may copy it unseen."""
    (_lasting if is_lasting else _latest).appendleft(weakref.ref(array))


def like(values: np.ndarray) -> np.ndarray | None:
    """A followed array that is still alive, and of which these values seem to be a copy."""
    for ref in (*_latest, *_lasting) if values.size > 1 else ():
        if (array := ref()) is not None and array.size == values.size:
            plain = np.asarray(array).reshape(values.shape)
            if np.array_equal(plain.astype(values.dtype), values, equal_nan=True):
                return array
    return None


def remember(values: np.ndarray, label: Label | None) -> None:
    """Keep the label of weights, which may be written out and read back unseen."""
    if label and (label.chains or label.flags & labels.REDUCED) and values.dtype.kind == "f":
        if (key := _fingerprint(values)) is not None:
            _remembered[key] = label._replace(batches=frozenset())
            _remembered.move_to_end(key)
        if len(_remembered) > _REMEMBERED:
            _remembered.popitem(last=False)


def recall(values: np.ndarray) -> Label | None:
    return _remembered.get(_fingerprint(values)) if _remembered else None


def _fingerprint(values: np.ndarray) -> tuple[int, bytes] | None:
    some = np.asarray(values).flat[:: values.size // _SAMPLED + 1]
    is_telling = some.dtype.kind == "f" and some.any()
    with np.errstate(over="ignore"):
        return (values.size, some.astype(np.float32).tobytes()) if is_telling else None
