"""The rows of the user's data set: reading their inputs, and making canaries in their form.

A row is a tensor, array or list of numbers; a tuple or list whose first part is the input; or a
dict, whose input is under a usual key or else is its first array that is not a target.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from dpaudit.core.errors import AuditError

_INPUT_KEYS = ("input_ids", "pixel_values", "input_values", "input_features", "inputs", "x")
_TARGET_KEYS = ("labels", "label", "targets", "target", "y")


def as_array(value: Any) -> np.ndarray:
    """A field of numbers as an array. Anything else raises `TypeError`."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    if not isinstance(value, np.ndarray | np.generic | Sequence | int | float):
        raise TypeError(f"it holds a {type(value).__name__}")
    if (array := np.asarray(value)).dtype.kind not in "biuf":
        raise TypeError("it holds text or objects, not numbers")
    return array


def _is_numbers(value: Any) -> bool:
    try:
        as_array(value)
    except (TypeError, ValueError):
        return False
    return True


def _fields(row: Any) -> dict[Any, Any]:
    """The row's parts by key or position. A bare input has the key None."""
    if isinstance(row, Mapping):
        return dict(row)
    if isinstance(row, tuple | list) and len(row) and not isinstance(row[0], int | float):
        return dict(enumerate(row))
    return {None: row}


def _rebuilt(example: Any, fields: dict[Any, Any]) -> Any:
    if isinstance(example, Mapping):
        return fields
    if None in fields:
        return fields[None]
    return getattr(example, "_make", type(example))(fields.values())


def _input_key(fields: dict[Any, Any]) -> Any:
    if not isinstance(first := next(iter(fields)), str):
        return first
    arrays = [
        key
        for key, value in fields.items()
        if key not in _TARGET_KEYS and _is_numbers(value) and as_array(value).ndim
    ]
    if not arrays:
        raise TypeError(f"none of {', '.join(fields)} is an array of numbers")
    return next((key for key in _INPUT_KEYS if key in arrays), arrays[0])


def input_of(row: Any) -> np.ndarray:
    fields = _fields(row)
    if (x := as_array(fields[_input_key(fields)])).ndim == 0:
        raise TypeError("its input is one number, and not an array")
    return x


def _label_key(row: Any) -> Any:
    """The key of the row's one class index, or None if it has none."""
    fields = _fields(row)
    for key in _TARGET_KEYS if isinstance(row, Mapping) else list(fields)[:0:-1]:
        if _is_numbers(fields.get(key)) and as_array(fields[key]).ndim == 0:
            return key
    return None


def class_of(row: Any) -> int | None:
    """The class index of a classifier's row, or None for any other row."""
    if (key := _label_key(row)) is None:
        return None
    if (label := as_array(row[key])) != int(label):
        raise TypeError(f"its target {label} is not a class index")
    return int(label)


def loss_strength(row: Any) -> float:
    """A score that is highest for a row whose loss is not flat when every output is one half.

    It counts the labels that are not ignored, and how far real targets lie from one half.
    """
    fields = _fields(row)
    del fields[_input_key(fields)]
    arrays = [as_array(value) for value in fields.values() if _is_numbers(value)]
    return sum(
        float(
            np.nan_to_num(np.abs(x - 0.5)).clip(0, 1).sum()
            if x.dtype.kind == "f"
            else (x >= 0).sum()
        )
        for x in arrays
    )


def like(value: Any, example: Any) -> Any:
    """`value` in the type of `example`, so that a loader can put them in one batch."""
    if isinstance(example, torch.Tensor):
        return torch.tensor(value).to(example)
    if isinstance(example, np.ndarray | np.generic):
        return value.astype(example.dtype)
    return value.tolist()


def with_input(example: Any, x: np.ndarray, label: np.ndarray | None = None) -> Any:
    """The row `example`, with the input `x` and, if given, the class index `label`."""
    fields = _fields(example)
    key = _input_key(fields)
    fields[key] = like(x, fields[key])
    if label is not None:
        key = _label_key(example)
        fields[key] = like(label, fields[key])
    return _rebuilt(example, fields)


def with_text(example: Any, tokens: np.ndarray, label: np.ndarray | None) -> Any:
    """The row `example` with unmasked `tokens`. With no `label`, they are its targets too."""
    fields = _fields(with_input(example, tokens, label))
    ours = {"attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
    if label is None:
        ours |= {key: tokens for key in fields if key == "labels" or not isinstance(key, str)}
    fields |= {key: like(value, fields[key]) for key, value in ours.items() if key in fields}
    return _rebuilt(example, fields)


def arrays_of(row: Any) -> list[np.ndarray]:
    """All the row's parts that are numbers."""
    return [as_array(value) for value in _fields(row).values() if _is_numbers(value)]


class RecordArrays(Sequence[list[np.ndarray]]):
    """The arrays of each record of a data set, read on demand."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        return arrays_of(self.dataset[range(len(self))[index]])


class Columns(Sequence[Any]):
    """An array of records, or a tuple, list or dict of such arrays, as rows."""

    def __init__(self, arrays: Any) -> None:
        self.arrays = arrays
        parts = {None: arrays} if hasattr(arrays, "shape") else arrays
        parts = dict(enumerate(parts)) if isinstance(parts, tuple | list) else parts
        shapes: list[Any] = (
            [getattr(one, "shape", ()) for one in parts.values()] if isinstance(parts, dict) else []
        )
        if not all(shapes) or len({shape[0] for shape in shapes}) != 1:
            raise AuditError(
                "dataset: for JAX or Keras, give arrays of one length, such as (x, y)."
            )
        self.columns = {key: np.asarray(column) for key, column in parts.items()}

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, index: Any) -> Any:
        return _rebuilt(self.arrays, {key: one[index, ...] for key, one in self.columns.items()})

    def followed_by(self, row: Any, count: int) -> Any:
        """The arrays, with copies of `row` at their ends."""
        parts = zip(self.columns.items(), _fields(row).values(), strict=True)
        found = {key: np.concatenate([one, [part] * count]) for (key, one), part in parts}
        return _rebuilt(self.arrays, found)


class Planted(Dataset[Any]):
    """The records of `dataset` that were not `removed`, and then `count` canaries."""

    def __init__(
        self, dataset: Any, removed: np.ndarray, count: int, canary: Callable[[int], Any]
    ) -> None:
        self.dataset, self.count, self.canary = dataset, count, canary
        self.kept = np.setdiff1d(np.arange(len(dataset)), removed)

    def __len__(self) -> int:
        return len(self.kept) + self.count

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        if index < len(self.kept):
            return self.dataset[int(self.kept[index])]
        return self.canary(index - len(self.kept))

    @functools.cached_property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        """All the rows' parts, if `dataset` is a `TensorDataset`."""
        added = [self.canary(index) for index in range(self.count)]
        return tuple(
            torch.cat([whole[self.kept], *(row[part][None] for row in added)])
            for part, whole in enumerate(self.dataset.tensors)
        )
