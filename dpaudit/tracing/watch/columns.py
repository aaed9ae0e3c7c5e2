"""Columns of records in any container: what kind each is, and how its rows are replaced."""

import copy
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from dpaudit.core.errors import AuditError
from dpaudit.tracing.watch import units
from dpaudit.tracing.watch.state import as_array

_SHRINK = 0.9  # A float stays within any bounds around zero that the others keep.
_NUDGE = 1e-5
_YEARS = 28  # The calendar repeats after that many.
_MOST_LABELS, _MOST_SMALL = 1000, 20
_MISSING = ("", "?", "NA", "N/A", "NaN", "nan", "null")
_NEW_WORD = "zqxjv~"
_NUMBER = re.compile(r"-?[\d.]+")
_FRACTION = re.compile(r"-?\d*\.0*[1-9]\d*")
_YEAR = re.compile(r"(?<![\d.:])\d{4}(?=[-/.])|(?<=[-/.])\d{4}\b")
_DATE = re.compile(r"\d{1,4}([-/.])\w{1,3}\1\d{1,4}")


def rebuilt(data: Any, change: Callable[[Any], Any]) -> Any:
    """`data` with `change` made to each of its columns. A column has one entry for each record."""
    if isinstance(data, tuple) and all(hasattr(one, "shape") for one in data):
        return tuple(rebuilt(one, change) for one in data)
    if isinstance(data, Mapping):
        return {key: rebuilt(one, change) if _has_rows(one) else one for key, one in data.items()}
    if type(data) is TensorDataset:
        return TensorDataset(*map(change, data.tensors))
    if hasattr(data, "iloc") and data.ndim == 2:
        import pandas as pd

        parts = [change(data.iloc[:, place]) for place in range(data.shape[1])]
        return pd.concat(parts, axis=1).set_axis(data.columns, axis=1)
    if isinstance(data, np.ndarray) and data.ndim == 2 and data.shape[1] > 1:
        if data.dtype.kind == "f" and np.isnan(data).any():  # A table, whose gaps may be filled.
            return np.column_stack([change(column) for column in data.T])
        if classes_of(data[:, -1]) is not None:  # Features and a label.
            return np.column_stack([change(data[:, :-1]), change(data[:, -1])])
    is_zipped = isinstance(data, list) and data and all(type(row) is tuple for row in data)
    if is_zipped and not units.holds_tables((data,)):
        return list(
            zip(*(change(list(column)) for column in zip(*data, strict=False)), strict=True)
        )
    if not _has_rows(data):
        raise AuditError(
            f"private: a {type(data).__name__} has no rows. Give arrays, tensors, data frames, "
            "lists or data sets."
        )
    return change(data)


def arrays_in(row: Any) -> list[Any]:
    parts = row.values() if isinstance(row, Mapping) else row
    return list(parts) if isinstance(row, Mapping | list | tuple) else [row]


def _has_rows(data: Any) -> bool:
    is_one = isinstance(data, str | bytes) or getattr(data, "ndim", 1) == 0
    return hasattr(data, "__len__") and hasattr(data, "__getitem__") and not is_one


def values_of(column: Any) -> np.ndarray:
    return as_array(column) if isinstance(column, Tensor) else np.asarray(column)


def extremes(columns: list[Any]) -> list[int]:
    """The rows that hold a real-valued column's least or largest entry."""
    arrays = (
        values_of(one) for one in columns if hasattr(one, "shape") and classes_of(one) is None
    )
    rows = (one.reshape(len(one), -1) for one in arrays if one.dtype.kind == "f" and one.size)
    filled = map(np.nan_to_num, rows)
    return [int(row) for one in filled for row in (one.max(1).argmax(), one.min(1).argmin())]


def is_real(column: Any) -> bool:
    """Whether it holds fractions, and no label."""
    values = values_of(column) if hasattr(column, "shape") else np.zeros(0, int)
    return values.dtype.kind == "f" and bool((values % 1 > 0).any()) and classes_of(column) is None


def holds_counts(column: Any) -> bool:
    """Whether it has many numbers though each is repeated, as ages are."""
    classes = classes_of(column)
    return classes is not None and classes.max() >= _MOST_SMALL and _holds_numbers(column)


def _holds_numbers(column: Any) -> bool:
    cells = cells_of(column)
    return cells is not None and any(_NUMBER.fullmatch(str(cell)) for cell in cells[:8])


def narrowed(column: Any) -> tuple[Any, np.ndarray]:
    """The column with the next number in place of its least and its largest, and those rows."""
    if isinstance(column, np.ndarray) and column.ndim == 2 and column.shape[1] > 1:
        ends = np.partition(column, [1, -2], axis=0)[[1, -2]]
        inner = column.clip(*ends) if is_real(column) else column
        return inner, np.flatnonzero((inner != column).any(1))
    cells, ranks = cells_of(column), ranks_of(column)
    is_ordered = cells is not None and (_holds_numbers(column) or _holds_dates(cells))
    if ranks is None or not is_ordered or (top := np.nan_to_num(ranks).max()) < _MOST_SMALL:
        return column, np.arange(0)
    source = np.arange(len(ranks))
    source[ranks == 0], source[ranks == top] = (ranks == 1).argmax(), (ranks == top - 1).argmax()
    return taken(column, source, np.arange(0), ()), np.flatnonzero(np.isin(ranks, (0, top)))


def nudged(column: Any) -> Any:
    """The column with each fraction a little smaller. A whole number may be a filter's limit."""
    return column - column * _NUDGE * (column % 1 != 0) if is_real(column) else column


def is_split(column: Any, records: int) -> bool:
    """Whether it holds the row numbers of a part of that many records."""
    rows = cells_of(column) if 0 < len(column) < records else None
    if rows is None or rows.dtype.kind not in "iu":
        return False
    return bool(len(np.unique(rows)) == len(rows) and 0 <= rows.min() <= rows.max() < records)


def ranks_of(column: Any) -> np.ndarray | None:
    """Each cell's rank among the distinct values, or NaN for a gap, if a row has one cell."""
    if (values := cells_of(column)) is None:
        return None
    if values.dtype.kind in "biuf":
        numbers = values.astype(float)
    else:
        import pandas as pd

        texts = pd.Series(values).mask(lambda cells: cells.isin(_MISSING))
        if _holds_dates(values):
            texts = pd.to_datetime(texts, errors="coerce", format="mixed", utc=True).rank()
        numbers = pd.to_numeric(texts, errors="coerce").to_numpy(float, na_value=np.nan)
        if np.isnan(numbers).sum() > texts.isna().sum():
            numbers = np.where(texts.isna(), np.nan, pd.factorize(values.astype(str))[0])
    return np.where(np.isnan(numbers), np.nan, np.unique(numbers, return_inverse=True)[1])


def _holds_dates(values: np.ndarray) -> bool:
    return any(_DATE.match(str(value)) for value in values[:8])


def at_an_end(ranks: np.ndarray) -> np.ndarray:
    """Which rows hold the least or the largest value, unless many do."""
    ends = np.array([ranks == 0, ranks == np.nan_to_num(ranks).max()])
    return np.asarray(ends[ends.mean(1) < 0.05].any(0))


def unusual_rows(ranks: np.ndarray) -> np.ndarray:
    """The rows that do not hold the commonest value: those above the median, if there are any."""
    if not len(present := ranks[~np.isnan(ranks)].astype(int)):
        return present
    others = (ranks >= 0) & (ranks != np.bincount(present).argmax())
    upper = others & (ranks > np.median(present))
    return np.flatnonzero(upper if upper.any() else others)


def cells_of(column: Any) -> np.ndarray | None:
    """A column's values, if each row has just one."""
    if not isinstance(column, list) and not hasattr(column, "shape"):
        return None
    first = column[0] if isinstance(column, list) and column else 0
    if isinstance(first, list | tuple) or np.ndim(first):
        return None
    values = values_of(column)
    return values.reshape(-1) if values.size == len(values) else None


def reworded(column: Any, rows: np.ndarray) -> Any:
    """The column with a new last word in each text of `rows`, which a vocabulary would take up."""
    return _edited(column, rows, _with_new_word)


def lengthened(column: Any, rows: np.ndarray) -> Any:
    """The column with the texts of `rows` longer than any other, which padding would follow."""

    def longer(record: Any) -> Any:
        if isinstance(record, dict):
            return {key: longer(one) for key, one in record.items()}
        is_text = isinstance(record, str) and " " in record.strip() and not _DATE.match(record)
        most = max(len(str(row)) for row in column) if is_text else 0
        return " ".join([record] * (2 * most // len(record) + 1)) if is_text else record

    return _edited(column, rows, longer)


def postdated(column: Any, rows: np.ndarray) -> Any:
    """The column with the dates of `rows` far after the others, which a window would follow.

    An earlier date would renumber the years, which a script may take as a public category.
    """
    if (cells := cells_of(column)) is None or not _holds_dates(cells):
        return column
    if cells.dtype.kind == "M":
        return column + np.timedelta64(365 * _YEARS, "D") * np.isin(np.arange(len(cells)), rows)

    def later(date: Any) -> Any:
        is_text = isinstance(date, str)
        return (
            _YEAR.sub(lambda year: str(int(year[0]) + _YEARS), date, count=1) if is_text else date
        )

    return _edited(column, rows, later)


def _edited(column: Any, rows: np.ndarray, edit: Callable[[Any], Any]) -> Any:
    is_texts = getattr(getattr(column, "dtype", None), "kind", "") == "O"
    if not (isinstance(column, list) or is_texts):
        return column
    changed = set(rows.tolist())
    texts = [edit(one) if row in changed else one for row, one in enumerate(column)]
    if isinstance(column, list):
        return texts
    (column := column.copy())[:] = texts
    return column


def _with_new_word(record: Any) -> Any:
    if isinstance(record, dict):  # Its single words are likely to be labels.
        texts = {k: v for k, v in record.items() if isinstance(v, str) and " " in v}
        return record | {key: _with_new_word(text) for key, text in texts.items()}
    if isinstance(record, list) and record and isinstance(record[-1], str):
        return [*record[:-1], _NEW_WORD]
    is_text = isinstance(record, str) and re.search(r"[^\W\d]", record)
    return re.sub(r"\S+\s*$", _NEW_WORD, record) if is_text else record


def classes_of(column: Any) -> np.ndarray | None:
    """Each row's class as a number, if the column holds a label or a small category."""
    if (values := cells_of(getattr(column, "targets", column))) is None:
        return None
    if _holds_dates(values):
        return None
    kinds, classes = np.unique(
        values.astype(str) if values.dtype == object else values, return_inverse=True
    )
    is_measured = any(_FRACTION.fullmatch(str(kind)) for kind in kinds[:_MOST_SMALL])
    most = min(_MOST_SMALL if is_measured else _MOST_LABELS, len(values) / 4)
    return classes.reshape(-1) if len(kinds) <= most else None


def taken(column: Any, source: np.ndarray, rows: np.ndarray, odd: tuple[float, ...]) -> Any:
    """The column with each row from `source`, and the floats of `rows` a little smaller.

    The last of those get the `odd` multiples of the largest entry, or for NaN one gap.
    """
    if isinstance(column, Tensor):
        values = taken(as_array(column), source, rows, odd)
        return torch.from_numpy(values).to(column)
    if hasattr(column, "iloc"):
        if column.dtype.kind == "f":
            return type(column)(
                taken(column.to_numpy(), source, rows, odd),
                column.index[: len(source)],
                name=column.name,
            )
        return column.iloc[source].set_axis(column.index[: len(source)])
    if isinstance(column, np.ndarray):
        values = column[source]
        if is_real(column):
            values[rows] *= _SHRINK
            for row, factor in zip(rows[::-1], odd, strict=False):
                cells = values[row : row + 1].reshape(-1)[: 1 if math.isnan(factor) else None]
                cells[:] = factor * np.nanmax(abs(column))
        elif values.dtype.kind in "iu" and values.ndim > 1 and len(rows) > len(source) / 4:
            top = np.unravel_index(column.argmax(), column.shape)[0]  # It may size a vocabulary.
            values[top] = column[top]
        return values
    if hasattr(column, "__array_namespace__"):
        return column.__array_namespace__().asarray(taken(np.asarray(column), source, rows, odd))
    if isinstance(column, list | tuple):
        return type(column)(column[row] for row in source)
    if hasattr(column, "select"):  # Hugging Face's data sets.
        return column.select(source.tolist())
    kind, changed = type(column), copy.copy(column)
    methods: dict[str, Any] = {
        "__getitem__": lambda _, row: column[int(source[row])],
        "__getitems__": None,
    }
    methods["__len__"] = lambda _: len(source)
    changed.__class__ = type(kind.__name__, (kind,), methods)
    return changed
