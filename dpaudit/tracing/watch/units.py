"""The users that marked rows belong to."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from dpaudit.core.errors import AuditError, suggestion
from dpaudit.tracing.watch.state import as_array, frames, is_users


def column_of(data: tuple[Any, ...], unit: Any) -> Any:
    """Each row's user: `unit` itself, or the column that it names."""
    if not isinstance(unit, str):
        return unit
    known: list[str] = []
    for part in data:
        names = part if isinstance(part, Mapping) else getattr(part, "column_names", None)
        if unit in (names := [*(getattr(part, "columns", ()) if names is None else names)]):
            return part[unit]
        is_rows = isinstance(part, list) and part and isinstance(part[0], Mapping)
        if is_rows and unit in (names := [*part[0]]):
            return [row.get(unit) for row in part]
        known += map(str, names)
    raise AuditError(f"unit: the data have no column {unit!r}. {suggestion(unit, known)}".strip())


def codes(column: Any) -> np.ndarray:
    """Each row's user as a number, in the sorted order of their names."""
    values = as_array(column) if isinstance(column, Tensor) else np.asarray(column)
    if values.ndim == 0 or values.size != len(values):
        raise AuditError("unit: give one user for each row, or the name of a column.")
    values = values.astype(str) if values.dtype == object else values
    return np.unique(values.reshape(-1), return_inverse=True)[1]


def largest(users: np.ndarray, turn: int) -> np.ndarray:
    """The rows of the user who has the most, or in later turns of the next ones."""
    order = np.argsort(-np.bincount(users), kind="stable")
    return np.flatnonzero(users == order[turn % len(order)])


def unusual(users: np.ndarray, categories: list[np.ndarray]) -> tuple[int, ...]:
    """Code may treat a user's devices or labels apart, so those with the most of them are tried."""
    sizes, found = np.bincount(users), []
    for column in categories:
        kinds = np.bincount(np.unique([users, column], axis=1)[0])
        if 0 < np.mean(kinds == kinds.max()) < 0.5:
            found.append(int(np.argmax(sizes * (kinds == kinds.max()))))
    return tuple(dict.fromkeys([*found[-2:], int(sizes.argmax()), int(sizes.argmin())]))


def holds_tables(data: tuple[Any, ...]) -> bool:
    """Whether each marked row is itself a table of records, as with a list of clients."""
    row = data[0][0] if isinstance(data[0], list) and data[0] else None
    parts = [*row.values()] if isinstance(row, Mapping) else row
    if not isinstance(parts, list | tuple) or len(parts) < 2:
        return hasattr(row, "tensors") or hasattr(row, "dataset") or hasattr(row, "columns")
    shapes: list[Any] = [getattr(part, "shape", ()) for part in parts]
    return all(shapes) and len({shape[0] for shape in shapes}) == 1 and len(shapes[0]) > 1


def rebind(old: Any, new: Any) -> None:
    """Give the script's global names for `old` the value `new`, as `private` does not return it."""
    for frame in frames():
        if is_users(frame.f_code):
            frame.f_globals.update({k: new for k, v in frame.f_globals.items() if v is old})
