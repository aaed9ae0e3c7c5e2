"""A user's training data: a table with a label column, or an NPZ file of inputs and labels."""

from pathlib import Path

import numpy as np

from dpaudit.core.errors import AuditError
from dpaudit.readers import cells
from dpaudit.readers.columns import Column, Table
from dpaudit.readers.files import read_arrays, read_table

_LABELS = ("label", "labels", "target", "targets", "class", "y")
_INPUTS = ("x", "inputs", "features", "data", "images")
_TRUTH = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_MOST_ROWS = 20_000_000


def read_examples(
    path: Path, label: str | None, decimal: str | None, renumber: bool = True
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The inputs [N, ...], their class indices [N], and notes on how the file was read.

    With `renumber`, the classes are numbered from 0. Without it the labels must be those numbers.
    """
    if (arrays := read_arrays(path)) is not None:
        inputs, labels = _from_arrays(arrays, path, label)
        return (
            inputs,
            np.unique(labels, return_inverse=True)[1] if renumber else labels.astype(int),
            [],
        )
    table = read_table(path, _MOST_ROWS, decimal)
    target, notes = _label_column(table, label), list(table.notes)
    features = []
    for column in table.columns:
        if column is target:
            continue
        if column.counts_rows:
            notes.append(f"{path.name}: the column {column.name!r} is an index, not a feature.")
            continue
        features.append(column.mapped(lambda word: _TRUTH.get(word, np.nan)))
        table.require(column, np.isfinite(features[-1]), "a finite number")
    if not features:
        raise AuditError(f"{path} has no feature columns beside the label {target.name!r}.")
    if not renumber:
        table.require(target, (target.numbers >= 0) & (target.numbers % 1 == 0), "a class index")
    labels = _classes(table, target) if renumber else target.numbers.astype(int)
    return np.stack(features, axis=1), labels, notes


def _from_arrays(
    arrays: dict[str, np.ndarray], path: Path, label: str | None
) -> tuple[np.ndarray, np.ndarray]:
    if len(arrays) == 1 and (only := next(iter(arrays.values()))).ndim == 2:
        return only[:, :-1], only[:, -1]
    inputs = [a for name, a in arrays.items() if name.lower() in _INPUTS]
    labels = [
        a for name, a in arrays.items() if name == label or (not label and name.lower() in _LABELS)
    ]
    if len(inputs) != 1 or len(labels) != 1:
        raise AuditError(f"{path}: expected the arrays 'x' and 'y', found {', '.join(arrays)}.")
    return inputs[0], labels[0].reshape(-1)


def _label_column(table: Table, label: str | None) -> Column:
    if label is not None:
        return table.column(label, "task.label")
    named = [column for column in table.columns if cells.name_key(column.name) in _LABELS]
    if len(named) > 1:
        names = " and ".join(repr(column.name) for column in named)
        raise AuditError(f"task.label: {table.source} has both {names}. Name the label's column.")
    return named[0] if named else table.columns[-1]


def _classes(table: Table, column: Column) -> np.ndarray:
    """Classes in sorted order: numbers first, then words without regard to case."""
    words = sorted({cells.tidy(word) for word in column.words} - cells.MISSING)
    after = np.nanmax(column.numbers, initial=0.0) + 1
    order = {word: after + i for i, word in enumerate(words)}
    values = column.mapped(lambda word: order.get(word, np.nan))
    whole = np.isfinite(values) & (values == np.round(values))
    table.require(column, whole, "a class (task.label names the label's column)")
    return np.unique(values, return_inverse=True)[1]
