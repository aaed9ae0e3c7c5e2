"""A user's training data: a table with a label column, or arrays of inputs and labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dpaudit.core.errors import AuditError
from dpaudit.readers import cells
from dpaudit.readers.columns import Column, Format, Table
from dpaudit.readers.files import MOST_CELLS, read_arrays, require_at_most

_LABELS = ("label", "labels", "target", "targets", "class", "y")
_INPUTS = ("x", "inputs", "features", "data", "images")
_TOTALS = ("total", "totals", "grand total", "sum")
_TRUTH = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_MOST_ROWS, _MOST_CATEGORIES = 20_000_000, 1000


@dataclass(frozen=True)
class Labelled:
    inputs: np.ndarray
    labels: np.ndarray
    read: str
    """What was read, in words."""
    warnings: list[str]


def read_examples(
    path: Path, label: str | None, form: Format, drop: Sequence[str] = (), as_given: bool = False
) -> Labelled:
    """The inputs [N, ...] and their classes [N], which are numbered in sorted order.

    If they are to stay `as_given`, for a model that exists, they must be class indices and numbers.
    """
    key = "--label" if as_given else "task.label"
    if (arrays := read_arrays(path)) is not None:
        if drop:
            raise AuditError(f"task.drop: {path} holds arrays, which have no columns to drop.")
        inputs, table = _from_arrays(arrays, path, label, key)
        target, read = table.columns[0], f"inputs of the shape {inputs.shape[1:]}"
    else:
        from dpaudit.readers.tables import read_table  # Pandas is slow to import.

        table = read_table(path, _MOST_ROWS, form)
        if len({len(column.numbers) for column in table.columns}) > 1:
            raise AuditError(f"{path}: its lists have different lengths.")
        if any(cells.tidy(column.text(-1)).rstrip(":") in _TOTALS for column in table.columns[:1]):
            raise AuditError(f"{path}, row {table.lines[-1]}: this looks like totals. Remove it.")
        dropped = {id(table.column(name, "task.drop")) for name in drop}
        kept = [column for column in table.columns if id(column) not in dropped]
        target = table.column(label, key) if label else _label_column(table, kept, key)
        is_odd = target.codes[0] >= 0 and (target.codes == target.codes[0]).sum() == 1
        if is_odd and not table.named and form.header is None:
            raise AuditError(f"{path}: its first row may be a header. Say so with task.header.")
        inputs, read = _features(table, [c for c in kept if c is not target], as_given)
    labels, names = _classes(table, target, key, as_given)
    read = (
        f"{len(labels):,} records from {path.name}, with {read}. The label is {target.name!r}, "
        f"with {len(names):,} classes: {_listed(names)}."
    )
    return Labelled(inputs, labels, read, table.notes)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(name[:40] for name in names[:12]) + ", ..." * (len(names) > 12)


def _from_arrays(
    arrays: dict[str, np.ndarray], path: Path, label: str | None, key: str
) -> tuple[np.ndarray, Table]:
    if len(arrays) == 1 and (only := next(iter(arrays.values()))).ndim == 2 and only.size:
        if label and not (label.isdecimal() and 1 <= int(label) <= only.shape[1]):
            raise AuditError(f"{key}: should be a column of {path}, from 1 to {only.shape[1]}.")
        place = int(label or only.shape[1]) - 1
        arrays = {"x": np.delete(only, place, 1), (label := f"column {place + 1}"): only[:, place]}
    inputs = [a for name, a in arrays.items() if name.lower() in _INPUTS]
    names = [name for name in arrays if name == label or (not label and name.lower() in _LABELS)]
    if len(inputs) != 1 or len(names) != 1:
        raise AuditError(f"{path}: expected the arrays 'x' and 'y', found {', '.join(arrays)}.")
    return inputs[0], Table.of(path, [Column.of(names[0], arrays[names[0]].reshape(-1))])


def _label_column(table: Table, columns: list[Column], key: str) -> Column:
    named = [column for column in columns if column.key in _LABELS]
    if len(named) > 1 or not columns:
        names = _listed([repr(column.name) for column in named])
        raise AuditError(f"{key}: name the label's column of {table.source}, among {names}.")
    if not named:
        table.notes.append(
            f"{table.source} has no column called label, so the last, {columns[-1].name!r}, was "
            f"taken for it. {key} names another."
        )
    return (named or columns)[-1]


def _features(table: Table, columns: list[Column], as_given: bool) -> tuple[np.ndarray, str]:
    """The columns as numbers, with one indicator for each word of a categorical one."""
    features, names, rows = [], [], len(table.lines)
    for column in columns:
        remedy = f"Mend it, or leave the column out with task.drop = [{column.name!r}]."
        values = column.mapped(lambda word: _TRUTH.get(word, np.nan))
        if column.is_index:
            table.notes.append(f"The column {column.name!r} numbers the rows, and is no feature.")
            continue
        names.append(column.name)
        if as_given or np.isfinite(values).mean() > 0.5 or np.isfinite(values).all():
            table.require(column, np.isfinite(values), "a finite number", remedy * (not as_given))
            features.append(values[:, None])
            continue
        codes, words = _categories(table, column, "a category", remedy)
        if len(words) > min(_MOST_CATEGORIES, max(rows / 2, 2)):
            raise AuditError(
                f"{table.source}: the column {column.name!r} has {len(words):,} different texts, "
                f"too many for categories. Leave it out with task.drop = [{column.name!r}]."
            )
        width = sum(part.shape[1] for part in features) + len(words)
        require_at_most(table.source, rows * width, MOST_CELLS, "cells, as indicators")
        features.append(codes[:, None] == np.arange(len(words)))
        names[-1] += f" ({len(words)} categories)"
    if not features:
        raise AuditError(f"{table.source} has no feature columns beside the label.")
    inputs = np.concatenate(features, axis=1, dtype=np.float64)
    return inputs, f"{inputs.shape[1]:,} features from the columns {_listed(names)}"


def _categories(
    table: Table, column: Column, what: str, remedy: str
) -> tuple[np.ndarray, list[str]]:
    """Each row's index into the sorted values: numbers first, then words without regard to case."""
    words = {cells.tidy(word) for word in column.words}
    words -= cells.MISSING if words <= cells.MISSING and (column.codes < 0).any() else cells.BLANK
    numbers = np.unique(column.numbers[np.isfinite(column.numbers)])
    order = {word: len(numbers) + i for i, word in enumerate(sorted(words))}
    codes = column.mapped(lambda word: order.get(word, np.nan))
    table.require(column, np.isfinite(codes), what, remedy)
    codes[column.codes < 0] = np.searchsorted(numbers, codes[column.codes < 0])
    used, codes = np.unique(codes.astype(int), return_inverse=True)
    names = [*(f"{number:g}" for number in numbers), *order]
    return codes, [names[i] for i in used]


def _classes(
    table: Table, column: Column, key: str, as_given: bool
) -> tuple[np.ndarray, list[str]]:
    remedy = f"dpaudit reads classes, not real-valued targets. {key} names the label's column."
    table.require(column, (column.codes >= 0) | (column.numbers % 1 == 0), "a class", remedy)
    labels, names = _categories(table, column, "a class", "Fill it in, or remove the row.")
    if as_given:
        table.require(column, column.numbers >= 0, "a class index")
        return column.numbers.astype(int), names
    lone = [name for name, count in zip(names, np.bincount(labels), strict=True) if count == 1]
    if len(names) < 2 or len(lone) > max(10, len(labels) / 2):
        raise AuditError(
            f"{table.source}: the label {column.name!r} has {len(names):,} different values in "
            f"{len(labels):,} records. {remedy}"
        )
    spellings = {word for word in column.words if cells.tidy(word) in names}
    if len(spellings) > len(set(map(cells.tidy, spellings))):
        table.notes.append(f"Classes of {column.name!r} that differ only in case were joined.")
    if lone:
        table.notes.append(f"These classes of {column.name!r} have one record: {_listed(lone)}.")
    return labels, names
