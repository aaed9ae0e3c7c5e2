"""Unmarked tables: finding those that are sampled, and giving them other records in a later run.

Nothing labels what is computed from a whole table, so the table is changed where it first gets a
name, or else where it is first sampled. The weights then show whether they depend on it.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpaudit.tracing.watch import labels, memory, rewriting
from dpaudit.tracing.watch.census import parts_of
from dpaudit.tracing.watch.columns import classes_of, rebuilt, taken, values_of
from dpaudit.tracing.watch.state import WatchState, around, digest

_MOST_PARTS, _READ_ROWS, _MOST_ENTRIES = 8, 256, 1 << 28


class WholeTables:
    def __init__(self, state: WatchState) -> None:
        self.state, self.ledger, self.wanted = state, state.ledger, state.spec.other_tables

    def watch(self) -> None:
        if self.wanted:
            rewriting.hook("bound", self._bound)
            for name in ("from_numpy", "as_tensor"):
                around(torch, name, self._writable)

    def sampled(self, table: Any) -> None:
        """Record the columns of a tensor or a data set that a batch is taken from."""
        if isinstance(table, Tensor) and not _is_column(table):  # It may be too large to change.
            self.ledger.has_unchanged_array |= labels.note_of(table).origin is not None
        for column in _columns(table):
            origin = labels.note_of(column).origin if isinstance(column, Tensor) else None
            array = origin() if origin else None
            column = array if array is not None and array.shape == column.shape else column
            is_wanted = self._is_wanted(column)
            self.ledger.has_unchanged_array |= array is not None and (is_wanted or not self.wanted)
            if is_wanted and not self.ledger.is_interpreted:
                self._changed(column)
            if found := _fingerprint(column):
                self.ledger.fingerprints.setdefault(len(column), set()).add(found)

    def holds(self, tensor: Tensor) -> bool:
        """Whether it is a copy of a sampled column."""
        known = _is_column(tensor) and self.ledger.fingerprints.get(len(tensor))
        return bool(known and _fingerprint(tensor) in known)

    def _bound(self, value: Any) -> Any:
        if self.state.is_busy or self.state.calls or self.state.losses:
            return value
        if type(value) in (tuple, list) and len(value) <= _MOST_PARTS:
            parts = [self._named(part) for part in value]
            is_same = all(new is old for new, old in zip(parts, value, strict=True))
            return value if is_same else type(value)(parts)
        return self._named(value)

    def _named(self, value: Any) -> Any:
        if not _is_column(value) or len(value) not in self.wanted:
            return value
        with self.state.busy():
            return self._changed(value) if self._is_wanted(value) else value

    def _is_wanted(self, column: Any) -> bool:
        return len(column) in self.wanted and _fingerprint(column) in self.wanted[len(column)]

    def _changed(self, column: Any) -> Any:
        """It with other records, in its own memory if that can be written to. Every class stays."""
        own = np.arange(size := len(column))
        source = self.state.rng("table").integers(max(1, size // 2), size=size)
        if (classes := classes_of(column)) is not None:
            firsts = np.unique(classes, return_index=True)[1]
            source[firsts] = firsts
        if hasattr(column, "iloc"):
            return rebuilt(column, lambda one: taken(one, source, own, ()))
        if isinstance(column, list):
            column[:] = taken(column, source, own, ())
            return column
        other = taken(column if isinstance(column, Tensor) else np.asarray(column), source, own, ())
        if not _is_writable(column):
            return other
        with contextlib.suppress(RuntimeError):  # Torch refuses if rows share their memory.
            (column.data if isinstance(column, Tensor) else np.asarray(column))[:] = other
        return column

    def _writable(self, convert: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A tensor does not know if its memory is a file that was mapped for reading."""
        if args and isinstance(args[0], np.ndarray) and _is_column(data := args[0]):
            is_fixed = len(data) in self.wanted and not data.flags.writeable
            args = (data.copy(), *args[1:]) if is_fixed else args
        return convert(*args, **kwargs)


def _columns(table: Any) -> Iterator[Any]:
    """A tensor or a list, or those in a data set that have a row for each record."""
    held = [table] if isinstance(table, Tensor | list) else getattr(table, "__dict__", {}).values()
    for value in held:
        for part in value if type(value) is tuple else [value]:
            if _is_column(part) and len(part) == len(table):
                yield part


def _is_column(value: Any) -> bool:
    if isinstance(value, Tensor):
        is_plain = type(value) is Tensor and value.layout == torch.strided and not value.is_meta
        is_plain = is_plain and labels.unwrapped(value) is value and not value.requires_grad
        return is_plain and value.dim() > 0 and 0 < value.numel() <= _MOST_ENTRIES
    if type(value) is list:
        return len(value) > _MOST_PARTS
    is_frame = type(value).__name__ in ("DataFrame", "Series") and hasattr(value, "iloc")
    is_array = memory.is_numeric(value) and value.ndim > 0
    return (is_frame or is_array) and 0 < value.size <= _MOST_ENTRIES


def _is_writable(column: Any) -> bool:
    if not isinstance(column, Tensor):
        return bool(column.flags.writeable)
    array = origin() if (origin := labels.note_of(column).origin) else None
    return array is None or bool(array.flags.writeable)


def _fingerprint(column: Any) -> bytes | None:
    """What a column keeps through a cast. Row numbers and constants have none."""
    rows = slice(None, None, len(column) // _READ_ROWS + 1)
    if isinstance(column, list) and not isinstance(column[0], int | float):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # Not every list is records.
            parts = [digest(part) for part in parts_of(column[rows])]
            return digest(b"".join(parts)) if len(set(parts)) > 1 else None
        return None
    with contextlib.suppress(TypeError, ValueError), np.errstate(over="ignore"):
        some = values_of(column.iloc[rows] if hasattr(column, "iloc") else column[rows])
        if some.dtype.kind in "iu" and some.ndim == 1 and len(np.unique(some)) == len(some):
            return None
        return digest(numbers) if np.ptp(numbers := some.astype(np.float32)) else None
    return None
