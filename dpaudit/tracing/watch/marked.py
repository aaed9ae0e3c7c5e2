"""The marked data, and their neighbours: other valid records in place of some or all of them."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from dpaudit.core.errors import AuditError
from dpaudit.tracing.ledger import ALL, Units
from dpaudit.tracing.watch import data_files, labels, units
from dpaudit.tracing.watch.arrays import ArrayWatch
from dpaudit.tracing.watch.census import row_digests
from dpaudit.tracing.watch.columns import (
    arrays_in,
    at_an_end,
    cells_of,
    classes_of,
    extremes,
    holds_counts,
    is_real,
    is_split,
    lengthened,
    narrowed,
    nudged,
    postdated,
    ranks_of,
    rebuilt,
    reworded,
    taken,
    unusual_rows,
    values_of,
)
from dpaudit.tracing.watch.state import WatchState, digest

_MOST_COLUMNS, _MOST_REPLACED, _KEPT = 8, 4, 40
_MOST_OF_A_CLASS = 5
_OUTLIERS = (-1e6, 1e6)


class Marked:
    def __init__(self, state: WatchState, arrays: ArrayWatch) -> None:
        self.state, self.spec, self.arrays = state, state.spec, arrays
        self.users: np.ndarray | None = None
        self.replaced: set[tuple[int, int]] = set()

    def mark(self, data: tuple[Any, ...], unit: Any) -> tuple[Any, ...]:
        """What `dpaudit.private` returns in this run."""
        with self.state.busy():
            if not self.state.ledger.marked:  # No earlier file can have been made from these data.
                self.state.ledger.opened.clear()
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
            rebuilt(part, listed)
        if self.users is not None:
            if any(len(column) != len(self.users) for column in columns):
                raise AuditError(
                    f"unit: it has {len(self.users):,} entries, and the data other rows."
                )
            self.state.has_units, self.state.ledger.unit = True, "user"
            kinds = [one for one in map(classes_of, columns[-_MOST_COLUMNS:]) if one is not None]
            self.state.ledger.units = Units(self.users, units.unusual(self.users, kinds))
        changed: dict[int, Any] = {}
        for size in dict.fromkeys(map(len, columns)):
            some = [column for column in columns if len(column) == size]
            if all(is_split(column, max(map(len, columns))) for column in some):
                continue
            self._count(size, some[0])
            if self.state.is_paired and self.spec.reference is None and size > 1:
                amounts = (column for column in some if not self._names_users(column))
                self.state.ledger.has_counts |= any(map(holds_counts, amounts))
            if ALL in self.spec.samplers and self.state.leaves_out((ALL, 0)):
                kept = np.setdiff1d(np.arange(size), self._largest(some[0]))
                sources, rows = [kept] * len(some), np.arange(0)
                if unit is not None:
                    units.rebind(unit, taken(unit, kept, rows, ()))
            elif self.spec.change == "digits":
                changed |= {id(column): nudged(column) for column in some}
                continue
            elif self.spec.change == "ends" and size > 1:
                found = {id(one): narrowed(one) for one in some if not self._names_users(one)}
                changed |= {key: column for key, (column, _) in found.items()}
                rows = np.concatenate([[], *(rows for _, rows in found.values())])
                self.state.ledger.replaced_rows += len(np.unique(rows))
                continue
            elif self.spec.change and size > 1:
                some = [column for column in some if not self._names_users(column)] or some
                sources, rows = self._design(size, some)
            else:
                continue
            unusual = self.spec.change if self.spec.is_unusual else None
            real = next((id(column) for column in some if is_real(column)), None)
            for column, source in zip(some, sources, strict=True):
                has_gap = (
                    unusual == "copies" and id(column) == real and not isinstance(column, Tensor)
                )
                odd = (math.nan,) if has_gap else _OUTLIERS if unusual == "records" else ()
                changed[id(column)] = taken(column, source, rows, odd)
                if name and isinstance(column, list) and isinstance(column[0], Mapping):
                    users = column if len(source) == size else changed[id(column)]
                    rest = zip(changed[id(column)], users, strict=True)
                    changed[id(column)] = [{**row, name: own[name]} for row, own in rest]
                if unusual == "all" and classes_of(column) is None:
                    changed[id(column)] = reworded(changed[id(column)], rows)
                if unusual == "records" and classes_of(column) is None:
                    longer = lengthened(changed[id(column)], rows[-1:])
                    changed[id(column)] = postdated(longer, rows[:1])
        others = (changed.get(id(column), column) for column in columns)
        return tuple(rebuilt(part, lambda _: next(others)) for part in data) if changed else data

    def _largest(self, column: Any) -> np.ndarray:
        """The rows of the largest user. A record's is the last."""
        if self.users is not None:
            return units.largest(self.users, self.spec.turn)
        if not self.state.has_units:
            return np.array([len(column) - 1])
        sizes = [sum(map(len, arrays_in(row))) for row in column]
        return np.argsort(-np.array(sizes), kind="stable")[[self.spec.turn % len(sizes)]]

    def _names_users(self, column: Any) -> bool:
        values = None if self.users is None else cells_of(column)
        return values is not None and np.array_equal(units.codes(values), self.users)  # type: ignore[arg-type]

    def _count(self, size: int, column: Any) -> None:
        is_reference = self.state.is_paired and self.spec.reference is None
        is_read = is_reference and size and hasattr(column, "__dlpack__")
        rows: Any = values_of(column).reshape(size, -1) if is_read else []
        self.state.ledger.marked.setdefault(size, row_digests(rows))
        if self.state.is_rank and size:  # Ranks may mark the same records, or each its own.
            first = values_of(column) if hasattr(column, "shape") else column[0]
            self.state.ledger.drawn[ALL] = digest(first), None

    def _design(self, size: int, columns: list[Any]) -> tuple[list[np.ndarray], np.ndarray]:
        """For each column, the row that each row is taken from; and the rows that change."""
        spec, own = self.spec, np.arange(size)
        known = [one for one in map(classes_of, columns) if one is not None]
        if spec.change in ("all", "copies", "trained"):
            is_part = (
                spec.change == "trained" and spec.trained is not None and len(spec.trained) == size
            )
            return self._others(columns, known, own[spec.trained] if is_part else own)
        if spec.change == "few":
            return self._few_alone(columns, known)
        if spec.change == "block":
            return self._block(columns, known)
        if spec.change == "unit":
            return self._swapped(columns, known)
        return self._few(columns, known)

    def _few_alone(
        self, columns: list[Any], classes: list[np.ndarray]
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """The records that stay among other data fill the table, so that no class is rare."""
        source = np.arange(len(columns[0]))
        rows = self._others(columns, classes, source)[1]
        few = np.setdiff1d(source, rows)
        shares = [1 / np.bincount(one[few])[one[few]] / (one.max() + 1) for one in classes]
        weights = np.max([np.full(len(few), 1 / len(few)), *shares], 0)
        source[rows] = self.state.rng("few").choice(few, len(rows), p=weights / weights.sum())
        return [source] * len(columns), np.arange(0)

    def _block(
        self, columns: list[Any], classes: list[np.ndarray]
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Most records become exact copies of one. Each next one is unlike those before it."""
        size = len(columns[0])
        rng = self.state.rng("marked", size)
        cells = [ranks for ranks in map(ranks_of, columns) if ranks is not None]
        rest = rng.choice(size, max(1, size // 5), replace=False)
        table = np.array([np.arange(size), *classes, *classes, *cells]).T[rest]
        alike = np.zeros(len(rest))
        for _ in range(self.spec.copied + 1):
            chosen = alike.argmin()
            alike = alike / 2 + (table == table[chosen]).sum(1)
            alike[chosen] = np.inf
        kept = np.concatenate([rest, *(np.unique(one, return_index=True)[1] for one in classes)])
        source = np.full(size, rest[chosen])
        source[kept] = kept
        return [source] * len(columns), np.arange(0)

    def _swapped(
        self, columns: list[Any], classes: list[np.ndarray]
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """The largest user's records get other labels, or else are other users' records."""
        own, rows = np.arange(len(columns[0])), self._largest(columns[0])
        sources, rng = [own.copy() for _ in columns], self.state.rng("unit")
        labelled = [place for place, one in enumerate(columns) if classes_of(one) is not None][-1:]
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
        # The first record changes its class too. It must not cancel those in the counts, even if
        # a split holds some of them out.
        alike = own[table[:, -1] == table[chosen[0], -1]] if chosen else own[:0]
        is_large = len(alike) > 4 * _MOST_REPLACED and not is_alike
        chosen += [*alike[-1:], *rng.choice(alike, 2 * is_large, replace=False)] if chosen else []
        extreme = [] if is_alike else [0, *extremes(columns)[:_MOST_REPLACED]]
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
        A second choice is one with the fewest.
        """
        size, ledger = len(columns[0]), self.state.ledger
        rng, ranks = self.state.rng("marked", size), [ranks_of(column) for column in columns]
        ends = np.any([np.zeros(size), *(at_an_end(one) for one in ranks if one is not None)], 0)
        shuffled = rng.permutation(size)  # If it can be helped, no minimum or maximum stays.
        shuffled = shuffled[np.argsort(ends[shuffled], kind="stable")]
        at_random = shuffled[: (most := min(_KEPT, size // 8))]
        if self.users is not None:  # A user's rows may depend on each other, so they stay together.
            chosen = rng.choice(
                count := self.users.max() + 1, most := min(_KEPT, count // 8), False
            )
            at_random = np.flatnonzero(np.isin(self.users, chosen))
        gaps = np.isnan([one for one in ranks if one is not None] or [np.zeros(size)])
        kept = [shuffled[_first_of_each(one[shuffled])] for one in classes]
        kept += [at_random, rng.permutation(np.flatnonzero(gaps.any(0)))[:most]]
        rows = np.setdiff1d(rows, np.setdiff1d(np.concatenate(kept), extremes(columns)))
        ledger.kept = max(ledger.kept, most)
        ledger.unchanged = min(
            ledger.unchanged or size, size - len(rows) if self.users is None else most
        )
        part = shuffled[size // 8 :][: max(2, size // 10)]
        is_skewed = self.spec.is_unusual and self.spec.change == "all"
        sources = [np.arange(size) for _ in columns]
        for source, rank in zip(sources, ranks, strict=True):
            source[rows] = rng.choice(part, len(rows))
            if self.spec.change == "copies":
                source[rows] = shuffled[(gaps.sum(0)[shuffled] * (-1) ** self.spec.copied).argmax()]
            if is_skewed and rank is not None and len(unusual := unusual_rows(rank)):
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
            data_files.change(path, lambda data: self._changed((data,), self.spec.unit)[0])


def _first_of_each(classes: np.ndarray) -> np.ndarray:
    """The first places of each class: several if there is room, as a filter may drop some."""
    count = np.clip(len(classes) // (20 * (classes.max() + 1)), 1, _MOST_OF_A_CLASS)
    order = np.argsort(classes, kind="stable")
    return order[np.arange(len(order)) - classes[order].searchsorted(classes[order]) < count]
