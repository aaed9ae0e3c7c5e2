"""Batches: the draws that choose them, the rows that they pick, and their design."""

import collections
import pickle
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from dpaudit.tracing.ledger import ALL, Key, Role, Source, Step, Table
from dpaudit.tracing.watch import labels
from dpaudit.tracing.watch.census import Census, Rare
from dpaudit.tracing.watch.labels import DATA, Label
from dpaudit.tracing.watch.state import State, as_array, digest

FEWEST_RECORDS = 8
_MOST_TABLES, _OUTLIER = 2000, 1000
_CENSUS_SECONDS, _MARKED_CENSUS_SECONDS = 3.0, 600.0


@dataclass(eq=False)
class Records:
    """A table, as it is known inside the run. Its name is the key of its first batch."""

    name: Key
    table: Table
    line: str
    census: Census = field(default_factory=Census)
    columns: set[int] = field(default_factory=set)


@dataclass(eq=False)
class Batch:
    key: Key
    serial: int
    population: int
    rows: np.ndarray | None
    """In ascending order if a Poisson draw chose them. None for a stream."""
    rate: float | None = None
    records: Records | None = None
    taken: int = 0
    """The number of its rows that have been picked."""
    is_seen: bool = False
    """Whether tensors were seen to be made of its rows."""
    is_fetched: bool = False
    is_counted: bool = False
    altered: np.ndarray | None = None
    seed: int | None = None
    """Of the generator behind a sampler's first draw."""
    order: np.ndarray | None = None
    """The permutation that begins with its rows, if a binomial size and a choice drew it."""

    @property
    def is_poisson(self) -> bool:
        return self.rate is not None and self.rate < 1

    def is_padded_by(self, rows: np.ndarray) -> bool:
        """Whether these are its last rows and then padding, which is meant to have no weight."""
        if self.rows is None or not self.is_poisson:
            return False
        if (left := len(self.rows) - self.taken) > 0:
            return left < len(rows) and bool(np.isin(rows[:left], self.rows).all())
        following = () if self.order is None else self.order[self.taken :][: len(rows)]
        is_padding = len(rows) > 1 and (not np.ptp(rows) or np.array_equal(rows, following))
        return is_padding and not self.is_counted

    @property
    def label(self) -> Label:
        name, line = (self.records.name, self.records.line) if self.records else (self.key[0], "")
        return Label(DATA, frozenset([self]), frozenset([Source("rows", name, line)]))


class Batches:
    def __init__(self, state: State) -> None:
        self.state, self.plan, self.ledger = state, state.plan, state.ledger
        self.counts: collections.Counter[str] = collections.Counter()
        self.recent: collections.deque[Batch] = collections.deque(maxlen=32)
        self.by_rows: weakref.WeakValueDictionary[bytes, Batch] = weakref.WeakValueDictionary()
        self.waiting: collections.deque[Batch] = collections.deque(maxlen=20_000)
        """Draws from which nothing has been picked yet."""
        self.large_draws: set[bytes] = set()
        self.last_pick: tuple[bytes, Batch] | None = None
        """The latest rows that were picked, until a sum is noised. Other columns may follow."""
        self.datasets: dict[int, tuple[Any, Records]] = {}
        self.roots: dict[int, tuple[Any, object]] = {}
        self.rare: dict[int, list[Rare]] = {}
        self.needs_outlier = self.plan.has_outlier
        self.fetch: Callable[[Any, int], Any] = lambda dataset, row: dataset[row]

    def _new(self, site: str, population: int, rows: np.ndarray | None) -> Batch:
        self.state.has_begun = True
        self.counts[site] += 1
        return Batch((site, self.counts[site] - 1), self.counts.total(), population, rows)

    def role(self, label: Label | None) -> Role | None:
        return self.plan.roles.get(key_of(label)) if labels.is_data(label) else None

    def is_rescaled(self, label: Label | None) -> bool:
        return bool((role := self.role(label)) and (role.scale != 1 or self.needs_outlier))

    def rescale(self, features: Tensor, label: Label | None) -> Tensor:
        """Give a batch's features the scale of its role, or an outlier, in place."""
        if (role := self.role(label)) and features.is_floating_point():
            self.ledger.is_amplified |= role.scale > 1
            features *= role.scale
            features[:1] *= _OUTLIER if self.needs_outlier else 1
            self.needs_outlier = False
        return features

    def drawn(self, rows: np.ndarray, chances: Any, population: int) -> np.ndarray:
        """Record a Poisson draw, and return the rows that it is to have."""
        site = self.state.place()
        batch = self._new(site, population, rows)
        batch.rate = min(1.0, float(np.max(chances)))
        self.ledger.poisson[site] = self.counts[site]
        if site in self.plan.samplers and batch.is_poisson:
            batch.rows = rows = self._designed(batch, chances)
        whole = digest(np.append(rows, population))
        if not len(rows):
            self.ledger.empty_draws.append(batch.key)
        elif len(rows) * np.log(population / len(rows)) > 40 and batch.rate < 0.9:
            if whole in self.large_draws:
                self.ledger.repeated_draw = self.state.line()
            self.large_draws.add(whole)
        self.by_rows[whole] = batch
        self.recent.append(batch)
        self.waiting.append(batch)
        return rows

    def redrawn(self, rows: np.ndarray) -> None:
        """Give the latest draw its rows, once a choice has followed its size."""
        batch = self.recent[-1]
        batch.rows, self.by_rows[digest(np.append(rows, batch.population))] = rows, batch

    def _designed(self, batch: Batch, chances: Any) -> np.ndarray:
        """A batch that the sampler could have drawn. It keeps a record when one is left out."""
        if batch.key in self.plan.rows:
            return self.plan.rows[batch.key]
        rng = self.state.rng(batch.key, self.plan.other_batches)
        rows = np.flatnonzero(rng.random(batch.population) < chances)
        role, rare = self.plan.roles.get(batch.key, Role()), self.rare.get(batch.population)
        is_other = self.plan.other_batches or self.plan.change in ("all", "trained")
        size, place = role.size if np.ptp(chances) == 0 and not is_other else 0, role.place
        if size or len(rows) < 2:
            rows = np.sort(rng.choice(batch.population, max(2, size), replace=False))
        if place is not None and place > 2 and rare:
            chosen, unlike = rare[(place - 3) % len(rare)]
            if unlike is not None and len(unlike) >= len(rows):
                rows = rng.choice(unlike, len(rows), replace=False)
            rows = np.union1d(rows, [chosen])
            return rows[rows != chosen] if self.plan.leave_out else rows
        return self._less_one(rows, place)

    def _less_one(self, rows: np.ndarray, place: int | None) -> np.ndarray:
        if place is None or not self.plan.leave_out or len(rows) < 2:
            return rows
        return np.delete(rows, (0, len(rows) // 2, -1)[place % 3])

    def draw_behind(self, rows: np.ndarray, population: int) -> Batch | None:
        """The Poisson draw of which these rows are the whole or a piece."""
        ordered = np.sort(rows)
        if batch := self.by_rows.get(digest(np.append(ordered, population))):
            return batch
        last = self.recent[-1] if self.recent else None
        is_column = self.last_pick == (digest(np.append(rows, population)), last)
        if last and last.population == population and (is_column or last.is_padded_by(rows)):
            return last
        if (np.diff(ordered) == 0).any():
            return None
        fitting = [
            batch
            for batch in self.recent
            if batch.population == population
            and batch.rows is not None
            and (0 < len(rows) < len(batch.rows) and batch.is_poisson)
            and (batch.rows.take(batch.rows.searchsorted(ordered), mode="clip") == ordered).all()
        ]
        unfinished = [b for b in fitting[-2:] if b.rows is not None and b.taken < len(b.rows)]
        found = next(iter(unfinished or fitting[-1:]), None)
        if found is None and last and last.rows is not None and len(last.rows) == len(rows):
            is_indirect = last.population != population and not last.is_counted
            return last if is_indirect and (not last.is_seen or last.altered is None) else None
        return found

    def picked(self, source: Any, rows: np.ndarray, draw: Batch | None) -> tuple[Batch, np.ndarray]:
        """Record that a tensor or a data set gives these rows, and return those that it is to."""
        size, whole = len(source), digest(np.append(rows, len(source)))
        if isinstance(source, Tensor) and self.last_pick and self.last_pick[0] == whole:
            batch = self.last_pick[1]
        else:
            batch = draw or self._new(f"one of {size}", size, rows)
            batch.taken += len(rows)
        self.last_pick = whole, batch
        self._taken_up(batch)
        batch.records = records = batch.records or self._records(source, batch)
        if batch.rate is not None:
            self.ledger.drawn_tables.add(records.name)
        if batch.key[0] in self.plan.samplers:
            self._count(source, records)
        if batch.is_poisson or not self.state.is_paired:
            return batch, rows
        if batch.altered is None:
            batch.altered = self._altered(batch, records, rows)
        return batch, batch.altered

    def _taken_up(self, batch: Batch) -> None:
        if self.waiting and batch is self.waiting[-1]:
            self.waiting.pop()
        elif self.waiting and batch is self.waiting[0]:
            self.waiting.popleft()

    def _altered(self, batch: Batch, records: Records, rows: np.ndarray) -> np.ndarray:
        """The rows of a batch that no Poisson draw chose, in a paired run."""
        plan, rng = self.plan, self.state.rng(batch.key)
        if plan.other_batches if records.name in plan.private else plan.other_inputs:
            return rng.integers(max(2, batch.population // 10), size=len(rows))
        return self._less_one(
            plan.rows.get(batch.key, rows), plan.roles.get(batch.key, Role()).place
        )

    def streamed(self) -> Batch:
        return self._new("a stream", 0, None)

    def _records(self, source: Any, batch: Batch) -> Records:
        if isinstance(source, Tensor):
            note = labels.note_of(source)
            known = note.tables = note.tables or {}
            key: Any = source.storage_offset(), source.shape
        else:
            known, key = self.datasets, id(source)
        if key not in known:
            root, members = _root(source)
            held = None if isinstance(source, Tensor) else source  # So that its id stays its own.
            name = self.roots.setdefault(id(root), (root, batch.key))[1]
            known[key] = (
                held,
                Records(batch.key, Table(len(source), name, members), self.state.line()),
            )
            if len(self.ledger.tables) < _MOST_TABLES:
                self.ledger.tables[batch.key] = known[key][1].table
        return known[key][1]

    def _count(self, source: Any, records: Records) -> None:
        """Add a column, or a whole data set, to the census of its records."""
        mark = source.data_ptr() if isinstance(source, Tensor) else id(source)
        if (
            mark in records.columns
            or len(records.columns) > 16
            or len(source) != records.table.size
        ):
            return
        records.columns.add(mark)
        census, table = records.census, records.table
        if isinstance(source, Tensor) or type(source) is TensorDataset:
            for column in getattr(source, "tensors", [source]):
                census.add(as_array(column))
        else:
            self._read(source, census)
        table.digests, table.first_cells = census.digests, census.first_cells
        table.is_distinctive = census.is_distinctive
        file = self.plan.file(f"rare-{digest(records.name).hex()}", self.plan.reference)
        if self.plan.reference is None:
            file.write_bytes(pickle.dumps(census.rare))
        self.rare[table.size] = [
            (row, unlike if unlike is None else unlike[unlike < table.size])
            for row, unlike in (pickle.loads(file.read_bytes()) if file.exists() else [])
            if row < table.size  # The reference may have had more records.
        ]

    def _read(self, dataset: Any, census: Census) -> None:
        """Reading a data set can be slow, so only the runs that need it do."""
        if self.plan.reference is None or self.plan.change not in (None, "trained"):
            seconds = _MARKED_CENSUS_SECONDS if self.ledger.marked else _CENSUS_SECONDS
            census.read(lambda row: self.fetch(dataset, row), len(dataset), seconds)

    def presumed(self, size: int | None = None) -> Batch | None:
        """The latest draw, if its rows were picked unseen and could be an input of this size."""
        batch = self.recent[-1] if self.recent else None
        if batch is None or batch.rows is None or (batch.is_seen and size is not None):
            return None
        is_masked = size == batch.population and not batch.is_counted
        return batch if size is None or size <= max(1, len(batch.rows)) or is_masked else None

    def count_in(self, step: Step, batches: frozenset[Batch]) -> None:
        """Note that these batches reached the sums of `step`."""
        self.last_pick = None
        for batch in sorted(batches, key=lambda batch: batch.serial):
            if batch.key in step.batches:
                continue
            is_first, batch.is_counted = not step.batches, True
            self._taken_up(batch)
            step.batches += (batch.key,)
            self.ledger.seeds.update([] if batch.seed is None else [batch.seed])
            if batch.records is None:
                name = batch.key[0], -batch.population
                table = self.ledger.tables.setdefault(name, Table(batch.population, name))
                batch.records = Records(name, table, "")
            is_new = batch.records.name not in step.tables
            step.tables += (batch.records.name,) * is_new
            self.ledger.tables.setdefault(batch.records.name, batch.records.table)
            if batch.rate is None or not (is_first or (is_new and step.rate is not None)):
                step.rate = None
            else:
                step.rate = max(step.rate or 0, batch.rate)
            self._count_uses(step, batch, batch.records.table)

    def _count_uses(self, step: Step, batch: Batch, table: Table) -> None:
        if batch.rows is None or batch.population != table.size:
            step.size += 0 if batch.rows is None else len(batch.rows)
            return
        if table.uses is None:
            table.uses = np.zeros(table.size, np.int32)
        rows, times = np.unique(batch.rows, return_counts=True)
        is_fresh = not table.uses[rows].any()
        step.size += len(batch.rows)
        step.repeats = max(step.repeats, int(times.max(initial=1)))
        if table.disjoint_steps == len(self.ledger.steps) - 1 and is_fresh:
            table.disjoint_steps += 1
        table.uses[rows] += times.astype(np.int32)
        if batch.key in self.plan.roles:
            step.rows = batch.rows if batch.altered is None else batch.altered


def key_of(label: Label | None) -> Key:
    """The step that a value belongs to."""
    batch = newest(label)
    return batch.key if batch else (ALL, label.age if label else 0)


def newest(label: Label | None) -> Batch | None:
    return max(label.batches, key=lambda batch: batch.serial, default=None) if label else None


def _root(source: Any) -> tuple[Any, np.ndarray]:
    """What a table is a part of, and its rows there."""
    if isinstance(source, Subset):
        root, members = _root(source.dataset)
        with_indices = source.indices
        indices = as_array(with_indices) if isinstance(with_indices, Tensor) else with_indices
        return root, members[np.asarray(indices, int)]
    first = source.tensors[0] if type(source) is TensorDataset else source
    if isinstance(first, Tensor) and first.stride(0) and first.is_contiguous():
        return labels.note_of(first), first.storage_offset() // first.stride(0) + np.arange(
            len(first)
        )
    return source, np.arange(len(source))
