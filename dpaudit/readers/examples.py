"""A user's training data: a table with a label column, or arrays of inputs and labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dpaudit.core.errors import AuditError, listed
from dpaudit.readers import cells, features, labels, matching
from dpaudit.readers.columns import Column, Format, Table
from dpaudit.readers.files import read_arrays, require_workbook

_INPUTS = ("x", "inputs", "features", "data", "images")
_TOTALS = ("total", "totals", "grand total", "sum")
_MOST_ROWS = 20_000_000


@dataclass(frozen=True)
class Labelled:
    """Records from a file. `read` and `warnings` are stored, so they never quote a cell."""

    inputs: np.ndarray
    labels: np.ndarray
    read: str
    """What was read, in words."""
    warnings: list[str]


def read_examples(
    path: Path, label: str | None, form: Format, drop: Sequence[str] = ()
) -> Labelled:
    """The inputs [N, ...] and their classes [N], which are numbered in sorted order."""
    return _read([path], label, form, drop, as_given=False)[0]


def read_together(
    paths: Sequence[Path], label: str | None, form: Format, drop: Sequence[str] = ()
) -> list[Labelled]:
    """Each file's records for a model that exists, with the columns in the first file's order.

    Nothing is encoded, so the labels must be class indices and the inputs numbers.
    """
    return _read(paths, label, form, drop, as_given=True) if paths else []


def _read(
    paths: Sequence[Path], label: str | None, form: Format, drop: Sequence[str], as_given: bool
) -> list[Labelled]:
    if form.sheet is not None:
        require_workbook(paths, form.option("sheet"))
    contents = [read_arrays(path) or _table(path, form) for path in paths]
    tables = [one for one in contents if isinstance(one, Table)]
    if len(tables) == len(paths):
        return _of_tables(tables, label, form, drop, as_given)
    bare = next(path for path, one in zip(paths, contents, strict=True) if isinstance(one, dict))
    if named := [table for table in tables if table.named]:
        raise matching.unnamed(named[0].source, bare)
    if drop:
        raise AuditError(f"{form.option('drop')}: {bare} holds arrays, with no columns to drop.")
    found = []
    for path, one in zip(paths, contents, strict=True):
        if isinstance(one, Table):
            found += _of_tables([one], label, form, (), as_given)
            continue
        if len(one) == 1 and (matrix := next(iter(one.values()))).ndim == 2 and matrix.size:
            label = label or str(labels.find_in_matrix(matrix, path, form, as_given) + 1)
            inputs, table = _of_matrix(matrix, path, label, form)
        else:
            inputs, table = _of_arrays(one, path, label, form)
        read = f"inputs of the shape {inputs.shape[1:]}"
        found.append(_labelled(table, table.columns[0], inputs, read, form, as_given))
    return found


def _table(path: Path, form: Format) -> Table:
    from dpaudit.readers.tables import read_table  # Pandas is slow to import.

    table = read_table(path, _MOST_ROWS, form)
    if len({len(column.numbers) for column in table.columns}) > 1:
        raise AuditError(f"{path}: its lists have different lengths: {table.lengths}.")
    if any(cells.tidy(column.text(-1)).rstrip(":") in _TOTALS for column in table.columns[:1]):
        raise AuditError(f"{path}, row {table.lines[-1]}: this looks like totals. Remove it.")
    return table


def _of_tables(
    tables: list[Table], label: str | None, form: Format, drop: Sequence[str], as_given: bool
) -> list[Labelled]:
    first, kept = tables[0], matching.matched(tables, drop, form)
    target = first.column(label, form.option("label")) if label else None
    target = target or labels.find(first, kept[0], form, as_given)
    if (place := next((i for i, c in enumerate(kept[0]) if c is target), None)) is None:
        raise AuditError(f"{form.option('drop')}: {first.quoted(target)} is the label.")
    is_header = bool(first.called(label)) if label else target.key in labels.NAMES
    others = [i for i in range(len(kept[0])) if i != place]
    indices = {i for i in others if any(columns[i].is_index for columns in kept)}
    found = []
    for table, columns in zip(tables, kept, strict=True):
        table, codes = table.vouched(columns if is_header else []), columns[place].codes
        is_odd = codes[0] >= 0 and (codes == codes[0]).sum() == 1
        if is_odd and not table.named and form.header is None:
            raise AuditError(f"{table.source}: its first row may be a header. {form.ask_header}")
        for i in sorted(indices):
            table.notes.append(f"Left out {table.stored(columns[i])}, which numbers the rows.")
        used = [columns[i] for i in others if i not in indices]
        inputs, read = features.read(table, used, form, as_given)
        found.append(_labelled(table, columns[place], inputs, read, form, as_given))
    return found


def _labelled(
    table: Table, target: Column, inputs: np.ndarray, read: str, form: Format, as_given: bool
) -> Labelled:
    classes, count = labels.classes(table, target, form, as_given)
    read = (
        f"{len(classes):,} records from {Path(table.source).name}, with {read}. The label is "
        f"{table.stored(target)}, with {count:,} classes."
    )
    return Labelled(inputs, classes, read, table.notes)


def _of_matrix(
    matrix: np.ndarray, path: Path, label: str, form: Format
) -> tuple[np.ndarray, Table]:
    if not (label.isdecimal() and 1 <= int(label) <= matrix.shape[1]):
        raise AuditError(
            f"{form.option('label')}: should be a column of {path}, from 1 to {matrix.shape[1]}."
        )
    target = Column.of(label, matrix[:, int(label) - 1])
    return np.delete(matrix, int(label) - 1, 1), Table.of(path, [target], named=False)


def _of_arrays(
    arrays: dict[str, np.ndarray], path: Path, label: str | None, form: Format
) -> tuple[np.ndarray, Table]:
    inputs = [name for name in arrays if name.lower() in _INPUTS]
    if len(inputs) != 1 or len(arrays) == 1:
        raise AuditError(f"{path}: expected the arrays 'x' and 'y', found {listed(arrays)}.")
    others = [name for name in arrays if name not in inputs]
    names = [n for n in others if (n == label if label else n.lower() in labels.NAMES)]
    if len(names) != 1:
        raise labels.question(path, map(repr, names or others), form, "array")
    target = Column.of(names[0], arrays[names[0]].reshape(-1))
    return arrays[inputs[0]], Table.of(path, [target]).vouched([target])
