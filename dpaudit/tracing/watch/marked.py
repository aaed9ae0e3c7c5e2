"""The marked data, and their neighbours: other valid records in place of some or all of them."""

import copy
import csv
import io
import json
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from dpaudit.core.errors import AuditError
from dpaudit.tracing.ledger import ALL, Units
from dpaudit.tracing.watch import labels, units
from dpaudit.tracing.watch.arrays import ArrayWatch
from dpaudit.tracing.watch.census import row_digests
from dpaudit.tracing.watch.state import WatchState, as_array, digest

_SHRINK = 0.9  # A float stays within any bounds around zero that the others keep.
_MOST_LABELS, _MOST_COLUMNS, _MOST_REPLACED, _KEPT = 1000, 8, 4, 40
_MISSING = ("", "?", "NA", "N/A", "NaN", "nan", "null")
_OUTLIERS = (-1e6, 1e6)
_NEW_WORD = "zqxjv~"


class Marked:
    def __init__(self, state: WatchState, arrays: ArrayWatch) -> None:
        self.state, self.spec, self.arrays = state, state.spec, arrays
        self.users: np.ndarray | None = None
        self.replaced: set[tuple[int, int]] = set()

    def mark(self, data: tuple[Any, ...], unit: Any) -> tuple[Any, ...]:
        """What `dpaudit.private` returns in this run."""
        with self.state.busy():
            if unit is None and units.holds_tables(data):
                self.state.has_units, self.state.ledger.unit = True, "client"
            changed = self._changed(data, unit)
            return tuple(self.arrays.marked(part, labels.MARKED) for part in changed)

    def _changed(self, data: tuple[Any, ...], unit: Any) -> tuple[Any, ...]:
        """Columns of one length are taken to be parts of the same records."""
        columns: list[Any] = []
        name, unit = unit if isinstance(unit, str) else None, units.column_of(data, unit)
        self.users = None if unit is None else units.codes(unit)

        def listed(column: Any) -> Any:
            columns.append(column)
            return column

        for part in data:
            _rebuilt(part, listed)
        if self.users is not None:
            if any(len(column) != len(self.users) for column in columns):
                raise AuditError(
                    f"unit: it has {len(self.users):,} entries, and the data other rows."
                )
            self.state.has_units, self.state.ledger.unit = True, "user"
            kinds = [one for one in map(_classes, columns[-_MOST_COLUMNS:]) if one is not None]
            self.state.ledger.units = Units(self.users, units.unusual(self.users, kinds))
        changed: dict[int, Any] = {}
        for size in dict.fromkeys(map(len, columns)):
            some = [column for column in columns if len(column) == size]
            self._count(size, some[0])
            if ALL in self.spec.samplers and self.state.leaves_out((ALL, 0)):
                kept = np.setdiff1d(np.arange(size), self._largest(some[0]))
                sources, rows = [kept] * len(some), np.arange(0)
                if unit is not None:
                    units.rebind(unit, _taken(unit, kept, rows, ()))
            elif self.spec.change and size > 1:
                some = [column for column in some if not self._names_users(column)] or some
                sources, rows = self._design(size, some)
            else:
                continue
            unusual = self.spec.change if self.spec.is_unusual else None
            real = next((id(column) for column in some if _is_real(column)), None)
            for column, source in zip(some, sources, strict=True):
                has_gap = (
                    unusual == "copies" and id(column) == real and not isinstance(column, Tensor)
                )
                odd = (math.nan,) if has_gap else _OUTLIERS if unusual == "records" else ()
                changed[id(column)] = _taken(column, source, rows, odd)
                if name and isinstance(column, list) and isinstance(column[0], Mapping):
                    users = column if len(source) == size else changed[id(column)]
                    rest = zip(changed[id(column)], users, strict=True)
                    changed[id(column)] = [{**row, name: own[name]} for row, own in rest]
                if unusual == "all" and _classes(column) is None:
                    changed[id(column)] = _reworded(changed[id(column)], rows)
        others = (changed.get(id(column), column) for column in columns)
        return tuple(_rebuilt(part, lambda _: next(others)) for part in data) if changed else data

    def _largest(self, column: Any) -> np.ndarray:
        """The rows of the largest user. A record's is the last."""
        if self.users is not None:
            return units.largest(self.users, self.spec.turn)
        if not self.state.has_units:
            return np.array([len(column) - 1])
        sizes = [sum(map(len, _arrays_in(row))) for row in column]
        return np.argsort(-np.array(sizes), kind="stable")[[self.spec.turn % len(sizes)]]

    def _names_users(self, column: Any) -> bool:
        values = None if self.users is None else _cells(column)
        return values is not None and np.array_equal(units.codes(values), self.users)  # type: ignore[arg-type]

    def _count(self, size: int, column: Any) -> None:
        is_reference = self.state.is_paired and self.spec.reference is None
        is_read = is_reference and size and hasattr(column, "__dlpack__")
        rows: Any = _values(column).reshape(size, -1) if is_read else []
        self.state.ledger.marked.setdefault(size, row_digests(rows))
        if self.state.is_rank and size:  # Ranks may mark the same records, or each its own.
            first = _values(column) if hasattr(column, "shape") else column[0]
            self.state.ledger.drawn[ALL] = digest(first), None

    def _design(self, size: int, columns: list[Any]) -> tuple[list[np.ndarray], np.ndarray]:
        """For each column, the row that each row is taken from; and the rows that change."""
        spec, own = self.spec, np.arange(size)
        known = [one for one in map(_classes, columns) if one is not None]
        if spec.change in ("all", "copies", "trained"):
            is_part = (
                spec.change == "trained" and spec.trained is not None and len(spec.trained) == size
            )
            return self._others(columns, known, own[spec.trained] if is_part else own)
        if spec.change == "unit":
            return self._swapped(columns, known)
        return self._few(columns, known)

    def _swapped(
        self, columns: list[Any], classes: list[np.ndarray]
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """The largest user's records get other labels, or else are other users' records."""
        own, rows = np.arange(len(columns[0])), self._largest(columns[0])
        sources, rng = [own.copy() for _ in columns], self.state.rng("unit")
        labelled = [place for place, one in enumerate(columns) if _classes(one) is not None][-1:]
        for place in labelled or range(len(columns)):
            label = classes[-1] if labelled else own
            firsts = np.unique(label, return_index=True)[1]
            sources[place][rows] = firsts[(label[rows] + len(firsts) // 2) % len(firsts)]
        if len(columns) == 1 and isinstance(columns[0], list) and self.state.has_units:
            sources[0][rows] = rng.choice(np.setdiff1d(own, rows), len(rows))
        return sources, np.arange(0)

    def _few(
        self, columns: list[Any], classes: list[np.ndarray]
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Replace records of rare classes by common ones, and the first and the extreme records."""
        own = np.arange(size := len(columns[0]))
        rng = self.state.rng("marked", size)
        table, source = np.array(classes or [np.zeros(size, int)]).T, own.copy()
        is_alike, chosen = self.spec.change == "same-labels", []
        for place, label in enumerate(table.T[::-1][:_MOST_COLUMNS]):
            counts = np.bincount(label)
            rarest = [c for c in np.argsort(counts, kind="stable") if counts[c] > is_alike]
            chosen += [
                rng.choice(own[label == c]) for c in rarest[: 1 if place else _MOST_REPLACED]
            ]
        # The first record changes its class too, and must not cancel those in the counts.
        chosen += own[table[:, -1] == table[chosen[0], -1]][-1:].tolist() if chosen else []
        extreme = [] if is_alike else [0, *_extremes(columns)[:_MOST_REPLACED]]
        rows = np.unique([*chosen, *extreme]).astype(int)
        commonness = sum(np.log(np.bincount(label))[label] for label in table.T)
        for row in rows:
            differences = (table != table[row]).sum(1)
            fit = commonness if row in chosen and not is_alike else -differences
            fit = np.where(own == row, -np.inf, fit if row or is_alike else differences)
            source[row] = rng.choice(own[fit == fit.max()])
        self.replaced |= {(size, int(row)) for row in rows}
        ledger, users = self.state.ledger, own if self.users is None else self.users
        ledger.replaced = len(self.replaced)
        ledger.replaced_rows = ledger.replaced + int(np.isin(users, users[rows]).sum()) - len(rows)
        return [source] * len(columns), rows

    def _others(
        self, columns: list[Any], classes: list[np.ndarray], rows: np.ndarray
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Records whose means, medians and modes are all others. A few stay, and every class.

        Copies are of the record with the most gaps, which takes most statistics to an extreme.
        """
        size, ledger = len(columns[0]), self.state.ledger
        rng, ranks = self.state.rng("marked", size), [_ranks(column) for column in columns]
        at_random = rng.choice(size, most := min(_KEPT, size // 8), replace=False)
        if self.users is not None:  # A user's rows may depend on each other, so they stay together.
            chosen = rng.choice(
                count := self.users.max() + 1, most := min(_KEPT, count // 8), False
            )
            at_random = np.flatnonzero(np.isin(self.users, chosen))
        gaps = np.isnan([one for one in ranks if one is not None] or [np.zeros(size)])
        kept = [np.unique(one, return_index=True)[1] for one in classes]
        kept += [at_random, rng.permutation(np.flatnonzero(gaps.any(0)))[:most]]
        rows = np.setdiff1d(rows, np.setdiff1d(np.concatenate(kept), _extremes(columns)))
        ledger.kept = max(ledger.kept, most)
        ledger.unchanged = min(
            ledger.unchanged or size, size - len(rows) if self.users is None else most
        )
        part = rng.choice(size, max(2, size // 10), replace=False)
        is_skewed = self.spec.is_unusual and self.spec.change == "all"
        sources = [np.arange(size) for _ in columns]
        for source, rank in zip(sources, ranks, strict=True):
            source[rows] = rng.choice(part, len(rows))
            if self.spec.change == "copies":
                source[rows] = gaps.sum(0).argmax()
            if is_skewed and rank is not None and len(unusual := _unusual(rank)):
                most_rows = rows[rng.random(len(rows)) < 0.8]
                source[most_rows] = rng.choice(unusual, len(most_rows))
                source[rows[: int(np.isnan(rank).any())]] = np.isnan(rank).argmax()  # One more gap.
        if (half := self.spec.half) is not None:
            for source in sources:
                source[1 - half :: 2] = np.arange(1 - half, size, 2)
            rows = rows[rows % 2 == half]
        return sources, rows

    def change_file(self, path: Path) -> None:
        """Write this run's version of the file that `--data` names, inside the sandbox."""
        with self.state.busy():
            read, write = _format_of(path)
            content = self._changed((data := read(path),), self.spec.unit)[0]
            if content is not data:
                write(content)


def _rebuilt(data: Any, change: Callable[[Any], Any]) -> Any:
    """`data` with `change` made to each of its columns. A column has one entry for each record."""
    if isinstance(data, tuple) and all(hasattr(one, "shape") for one in data):
        return tuple(_rebuilt(one, change) for one in data)
    if isinstance(data, Mapping):
        return {key: _rebuilt(one, change) if _has_rows(one) else one for key, one in data.items()}
    if type(data) is TensorDataset:
        return TensorDataset(*map(change, data.tensors))
    if hasattr(data, "iloc") and data.ndim == 2:
        import pandas as pd

        parts = [change(data.iloc[:, place]) for place in range(data.shape[1])]
        return pd.concat(parts, axis=1).set_axis(data.columns, axis=1)
    if isinstance(data, np.ndarray) and data.ndim == 2 and data.shape[1] > 1:
        if data.dtype.kind == "f" and np.isnan(data).any():  # A table, whose gaps may be filled.
            return np.column_stack([change(column) for column in data.T])
        if _classes(data[:, -1]) is not None:  # Features and a label.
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


def _arrays_in(row: Any) -> list[Any]:
    parts = row.values() if isinstance(row, Mapping) else row
    return list(parts) if isinstance(row, Mapping | list | tuple) else [row]


def _has_rows(data: Any) -> bool:
    is_one = isinstance(data, str | bytes) or getattr(data, "ndim", 1) == 0
    return hasattr(data, "__len__") and hasattr(data, "__getitem__") and not is_one


def _values(column: Any) -> np.ndarray:
    return as_array(column) if isinstance(column, Tensor) else np.asarray(column)


def _extremes(columns: list[Any]) -> list[int]:
    """The rows that hold a real-valued column's least or largest entry."""
    arrays = (_values(one) for one in columns if hasattr(one, "shape") and _classes(one) is None)
    rows = (one.reshape(len(one), -1) for one in arrays if one.dtype.kind == "f" and one.size)
    filled = map(np.nan_to_num, rows)
    return [int(row) for one in filled for row in (one.max(1).argmax(), one.min(1).argmin())]


def _is_real(column: Any) -> bool:
    """Whether it holds fractions, and no label."""
    values = _values(column) if hasattr(column, "shape") else np.zeros(0, int)
    return values.dtype.kind == "f" and bool((values % 1 > 0).any()) and _classes(column) is None


def _ranks(column: Any) -> np.ndarray | None:
    """Each cell's rank among the distinct values, or NaN for a gap, if a row has one cell."""
    if (values := _cells(column)) is None:
        return None
    if values.dtype.kind in "biuf":
        numbers = values.astype(float)
    else:
        import pandas as pd

        texts = pd.Series(values).mask(lambda cells: cells.isin(_MISSING))
        numbers = pd.to_numeric(texts, errors="coerce").to_numpy(float, na_value=np.nan)
        if np.isnan(numbers).sum() > texts.isna().sum():
            numbers = np.where(texts.isna(), np.nan, pd.factorize(values.astype(str))[0])
    return np.where(np.isnan(numbers), np.nan, np.unique(numbers, return_inverse=True)[1])


def _unusual(ranks: np.ndarray) -> np.ndarray:
    """The rows that do not hold the commonest value: those above the median, if there are any."""
    if not len(present := ranks[~np.isnan(ranks)].astype(int)):
        return present
    others = (ranks >= 0) & (ranks != np.bincount(present).argmax())
    upper = others & (ranks > np.median(present))
    return np.flatnonzero(upper if upper.any() else others)


def _cells(column: Any) -> np.ndarray | None:
    """A column's values, if each row has just one."""
    if not isinstance(column, list) and not hasattr(column, "shape"):
        return None
    first = column[0] if isinstance(column, list) and column else 0
    if isinstance(first, list | tuple) or np.ndim(first):
        return None
    values = _values(column)
    return values.reshape(-1) if values.size == len(values) else None


def _reworded(column: Any, rows: np.ndarray) -> Any:
    """The column with a new last word in each text of `rows`, which a vocabulary would take up."""
    is_texts = getattr(getattr(column, "dtype", None), "kind", "") == "O"
    if not (isinstance(column, list) or is_texts):
        return column
    changed = set(rows.tolist())
    texts = [_with_new_word(one) if row in changed else one for row, one in enumerate(column)]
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


def _classes(column: Any) -> np.ndarray | None:
    """Each row's class as a number, if the column holds a label or a small category."""
    if (values := _cells(getattr(column, "targets", column))) is None:
        return None
    kinds, classes = np.unique(
        values.astype(str) if values.dtype == object else values, return_inverse=True
    )
    return classes.reshape(-1) if len(kinds) <= min(_MOST_LABELS, len(values) / 4) else None


def _taken(column: Any, source: np.ndarray, rows: np.ndarray, odd: tuple[float, ...]) -> Any:
    """The column with each row from `source`, and the floats of `rows` a little smaller.

    The last of those get the `odd` multiples of the largest entry, or for NaN one gap.
    """
    if isinstance(column, Tensor):
        values = _taken(as_array(column), source, rows, odd)
        return torch.from_numpy(values).to(column)
    if hasattr(column, "iloc"):
        if column.dtype.kind == "f":
            return type(column)(
                _taken(column.to_numpy(), source, rows, odd),
                column.index[: len(source)],
                name=column.name,
            )
        return column.iloc[source].set_axis(column.index[: len(source)])
    if isinstance(column, np.ndarray):
        values = column[source]
        if _is_real(column):
            values[rows] *= _SHRINK
            for row, factor in zip(rows[::-1], odd, strict=False):
                cells = values[row : row + 1].reshape(-1)[: 1 if math.isnan(factor) else None]
                cells[:] = factor * np.nanmax(abs(column))
        elif values.dtype.kind in "iu" and values.ndim > 1 and len(rows) > len(source) / 4:
            top = np.unravel_index(column.argmax(), column.shape)[0]  # It may size a vocabulary.
            values[top] = column[top]
        return values
    if hasattr(column, "__array_namespace__"):
        return column.__array_namespace__().asarray(_taken(np.asarray(column), source, rows, odd))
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


def _format_of(path: Path) -> tuple[Callable[[Path], Any], Callable[[Any], Any]]:
    """How to read a file of records, and how to write others in its place."""
    import pandas as pd

    suffix = path.suffix.lower()
    if suffix == ".npy":
        return np.load, lambda array: np.save(path, array)
    if suffix == ".npz":
        return lambda path: dict(np.load(path)), lambda arrays: np.savez(path, **arrays)
    if suffix in (".pt", ".pth"):
        return lambda path: torch.load(path, weights_only=True), lambda data: torch.save(data, path)
    if suffix == ".parquet":
        return pd.read_parquet, lambda frame: frame.to_parquet(path)
    if suffix == ".jsonl":
        return (
            lambda path: [
                json.loads(line) for line in path.read_bytes().splitlines() if line.strip()
            ],
            lambda rows: path.write_text("".join(f"{json.dumps(row)}\n" for row in rows)),
        )
    if suffix not in (".csv", ".tsv", ".txt"):
        raise AuditError(
            f"--data: {path.name} is no CSV, TSV, JSON Lines, Parquet, NPY, NPZ or PT file. Mark "
            "the data in the script instead, with dpaudit.private(...)."
        )
    return _delimited(path)


def _delimited(path: Path) -> tuple[Callable[[Path], Any], Callable[[Any], Any]]:
    """Text keeps its title, its header and the spelling of every cell that does not change."""
    from dpaudit.readers import cells, dialect
    from dpaudit.readers.columns import Format

    lines = path.read_bytes().decode("latin-1").splitlines()
    found = dialect.sniff(lines[:1000], path.name, Format())
    rows = [
        row for row in csv.reader(lines[found.skipped :], delimiter=found.separator) if any(row)
    ]
    if len(set(map(len, rows))) != 1:
        raise AuditError(f"--data: the rows of {path.name} differ in their number of cells.")

    def column(texts: tuple[str, ...]) -> Any:
        is_real = all(map(cells.is_number, texts)) and any("." in text for text in texts)
        return (
            np.array(texts, float) if is_real and not any("," in t for t in texts) else list(texts)
        )

    def write(columns: Mapping[str, Any]) -> None:
        text = io.StringIO()
        text.writelines(f"{line}\n" for line in lines[: found.skipped])
        writer = csv.writer(text, delimiter=found.separator, lineterminator="\n")
        for old, new in zip(rows, zip(*columns.values(), strict=True), strict=False):
            writer.writerow(
                o if isinstance(n, float) and float(o) == n else n
                for o, n in zip(old, new, strict=True)
            )
        path.write_bytes(text.getvalue().encode("latin-1"))

    names = found.names if found.names and len(set(found.names)) == len(rows[0]) else None
    columns = map(column, zip(*rows, strict=True))
    return lambda _: dict(zip(names or map(str, range(len(rows[0]))), columns, strict=True)), write
