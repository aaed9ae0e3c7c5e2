"""Batches: the draws that choose them, the rows that they pick, and their design."""

import collections
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpaudit.tracing.ledger import ALL, Bin, Key, NoisedStep, Role, SampledTable
from dpaudit.tracing.watch import labels
from dpaudit.tracing.watch.labels import Label
from dpaudit.tracing.watch.seen import SeenBatch, SeenTable
from dpaudit.tracing.watch.state import WatchState, as_array, digest
from dpaudit.tracing.watch.tables import Tables

FEWEST_RECORDS = 8
NORMS = ("sqrt", "rsqrt", "norm", "linalg_vector_norm")
_OUTLIER, _MOST_NAMED = 1000, 20_000
Described = tuple[Key, int, float | None]
"""A batch's key, its population and its rate."""
_NO_BIN = "", None, None


class Batches:
    def __init__(self, state: WatchState) -> None:
        self.state, self.spec, self.ledger = state, state.spec, state.ledger
        self.counts: collections.Counter[str] = collections.Counter()
        self.recent: collections.deque[SeenBatch] = collections.deque(maxlen=32)
        self.by_rows: weakref.WeakValueDictionary[bytes, SeenBatch] = weakref.WeakValueDictionary()
        self.waiting: collections.deque[SeenBatch] = collections.deque(maxlen=20_000)
        """Draws from which nothing has been picked yet."""
        self.by_key: collections.OrderedDict[Key, SeenBatch] = collections.OrderedDict()
        """The latest batches of a rank."""
        self.partial: set[SeenTable] = set()
        """The tables of which this rank has left some rows of a draw."""
        self.shared = 0
        """The serial of the latest draw that other ranks were told of."""
        self.replicated: tuple[str, bytes, np.ndarray] = "", b"", np.zeros(0)
        """The latest draw's site, a digest of its real rows, and its designed ones."""
        self.large_draws: set[bytes] = set()
        self.last_pick: tuple[bytes, SeenBatch] | None = None
        """The latest rows that were picked, until a sum is noised. Other columns may follow."""
        self.last_size = 0
        self.bins: dict[bytes, tuple[str, Bin | None, int | None]] = {}
        """By their rows, the bins of the latest random allocations, each with its site and seed."""
        self.needs_outlier, self.tables = self.spec.has_outlier, Tables(state)

    def _new(self, site: str, population: int, rows: np.ndarray | None) -> SeenBatch:
        self.state.has_begun = True
        self.counts[site] += 1
        return self._keep(
            SeenBatch((site, self.counts[site] - 1), self.counts.total(), population, rows)
        )

    def _keep(self, batch: SeenBatch) -> SeenBatch:
        if self.state.is_rank:
            self.by_key[batch.key] = batch
            if len(self.by_key) > _MOST_NAMED:
                self.by_key.popitem(last=False)
        return batch

    def described(self, key: Key) -> Described:
        """A batch, as another rank is told of it."""
        batch = self.by_key.get(key)
        return (key, batch.population, batch.rate) if batch else (key, 0, None)

    def named(self, described: Described) -> SeenBatch | None:
        """This rank's batch with the key of another's, or else a stand-in for that."""
        key, population, rate = described
        if key in self.by_key or key[0] == ALL:
            return self.by_key.get(key)
        return self._keep(
            SeenBatch(key, self.counts.total(), population, None, rate, is_foreign=True)
        )

    def unshared_draws(self) -> list[Any]:
        new = [one for one in self.waiting if one.serial > self.shared and one.pool is None]
        self.shared = self.counts.total()
        return [(self.described(one.key), one.rows) for one in new if not one.is_foreign]

    def adopt_draw(self, described: Described, rows: np.ndarray, received: Tensor) -> None:
        """Take over another rank's Poisson draw, if this one has none, or has lost its own mask."""
        key, population, rate = described
        if key[0] in self.ledger.poisson:
            is_mask = received.shape == (population,) and key in self.by_key
            if not is_mask or not np.array_equal(np.flatnonzero(as_array(received)), rows):
                return
            self._taken_up(self.by_key[key])
        self.counts[key[0]] = key[1]
        batch = self._new(key[0], population, rows)
        batch.rate, batch.is_foreign = rate, True
        self._wait_for(batch)

    def role(self, label: Label | None) -> Role | None:
        return self.spec.roles.get(key_of(label)) if labels.is_data(label) else None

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
        if self.state.device and self.replicated[:2] == (site, digest(rows)):
            return self.replicated[2]  # Devices that have one key make one draw.
        batch, real = self._new(site, population, rows), digest(rows)
        batch.rate = min(1.0, float(np.max(chances)))
        self.ledger.poisson[site] = self.counts[site]
        if site in self.spec.samplers and batch.is_poisson:
            batch.rows = rows = self._designed(batch, chances)
        whole = digest(np.append(rows, population))
        if not len(rows):
            self.ledger.empty_draws.append(batch.key)
        elif len(rows) * np.log(population / len(rows)) > 40 and batch.rate < 0.9:
            if whole in self.large_draws:
                self.ledger.repeated_draw = self.state.line()
            self.large_draws.add(whole)
        self._wait_for(batch)
        self.replicated = site, real, rows
        return rows

    def _wait_for(self, batch: SeenBatch) -> None:
        self.by_rows[digest(np.append(batch.rows, batch.population))] = batch  # type: ignore[arg-type]
        self.recent.append(batch)
        self.waiting.append(batch)

    def redrawn(self, order: np.ndarray, size: int, pool: np.ndarray | None) -> None:
        """Give the latest draw its rows, once a choice has followed its size."""
        batch = self.recent[-1]
        batch.rows, batch.order = np.sort(order[:size]), order
        if pool is None or pool[-1] == len(pool) - 1:
            self.by_rows[digest(np.append(batch.rows, batch.population))] = batch
        else:
            batch.pool, self.by_rows[digest(pool[batch.rows])] = pool, batch

    def allocated(self, bins: np.ndarray, count: int, seed: int | None, site: str = "") -> None:
        """Record that each record fell into one of `count` bins, which may serve as batches."""
        site, name = site or self.state.place(), digest(bins)
        self.bins = dict([*self.bins.items()][-2 * max(count, 100) :])
        for place in range(count):
            rows = np.append(np.flatnonzero(bins == place), len(bins))
            self.bins[digest(rows)] = site, Bin(name, place, count), seed

    def count_norms(self, label: Label | None, count: int) -> None:
        if (batch := newest(label)) and batch.key[1] < 3 and not self.state.calls:
            batch.norms[self.state.place()] += count

    def is_of_batch(self, size: int) -> bool:
        """Whether that many rows were just picked, and have not been noised yet."""
        return self.last_pick is not None and self.last_size == size

    def holds(self, row: int, size: int) -> bool:
        """Whether the latest draw chose this row of a table, and has not been noised yet."""
        batch = self.recent[-1] if self.recent else None
        rows = batch.rows_in(size) if batch and batch.is_poisson else None
        return rows is not None and row in rows

    def may_fetch_from(self, source: Any) -> bool:
        """Whether it could be the table of the latest draw, and its records are still unread."""
        batch, state = self.recent[-1] if self.recent else None, self.state
        if batch is None or batch.records or batch.key[0] not in self.spec.samplers:
            return False
        if state.is_busy or state.calls or state.fetches or state.has_units or state.is_rank:
            return False
        return batch.is_poisson and self.tables.may_be_unread(source, batch)

    def fetched(self, source: Any, index: Any) -> None:
        """Note that the user's code indexes such a source, perhaps for one record of the draw."""
        row = index.start if isinstance(index, slice) else index
        with self.state.busy():
            is_one = isinstance(row, int | np.integer) or getattr(row, "shape", None) == ()
            if is_one and self.holds(int(row), len(source)):
                self.tables.count_unpicked(source, int(row), self.recent[-1])

    def _designed(self, batch: SeenBatch, chances: Any) -> np.ndarray:
        """A batch that the sampler could have drawn. It keeps a record when one is left out."""
        if batch.key in self.spec.rows:
            return self.spec.rows[batch.key]
        own = [self.state.rank] * (batch.key[0] in self.spec.apart)
        rng = self.state.rng(batch.key, self.spec.other_batches, *own)
        rows = np.flatnonzero(rng.random(batch.population) < chances)
        role, rare = self.spec.roles.get(batch.key, Role()), self.tables.rare.get(batch.population)
        if (units := self.ledger.units) and batch.population == units.count:
            rare = [(user, None) for user in units.unusual]
        is_other = self.spec.other_batches or self.spec.change in ("all", "trained")
        size, place = role.size if np.ptp(chances) == 0 and not is_other else 0, role.place
        if size or len(rows) < 2:
            rows = np.sort(rng.choice(batch.population, max(2, size), replace=False))
        if place is not None and place > 2 and rare:
            chosen, unlike = rare[(place - 3) % len(rare)]
            if unlike is not None and len(unlike) >= len(rows):
                rows = rng.choice(unlike, len(rows), replace=False)
            rows = np.union1d(rows, [chosen])
            return rows[rows != chosen] if self.state.leaves_out(batch.key) else rows
        return self._less_one(batch, rows, place)

    def _less_one(self, batch: SeenBatch, rows: np.ndarray, place: int | None) -> np.ndarray:
        if place is None or not self.state.leaves_out(batch.key) or len(rows) < 2:
            return rows
        return np.delete(rows, (0, len(rows) // 2, -1)[place % 3])

    def draw_behind(
        self, rows: np.ndarray, population: int, is_mask: bool = False
    ) -> SeenBatch | None:
        """The Poisson draw of which these rows are the whole or a piece."""
        ordered, first = np.sort(rows), self.waiting[0] if self.waiting else None
        if (
            first
            and not len(rows)
            and (own := first.rows_in(population)) is not None
            and not len(own)
        ):
            return first
        for key in (np.append(ordered, population), ordered):
            if (batch := self.by_rows.get(digest(key))) and batch.rows_in(population) is not None:
                return batch
        last = self.recent[-1] if self.recent else None
        is_column = self.last_pick == (digest(np.append(rows, population)), last)
        if last and last.population == population and (is_column or last.is_padded_by(rows)):
            return last
        own = first.rows_in(population) if first else None
        size = len(own) if own is not None and len(own) < len(rows) else 0
        if size and not np.ptp(rows[size:]) and np.array_equal(np.sort(rows[:size]), own):  # type: ignore[arg-type]
            return first  # It was drawn ahead of others, and is padded.
        if (np.diff(ordered) == 0).any():
            return None
        fitting = [
            batch
            for batch in self.recent
            if (own := batch.rows_in(population)) is not None
            and (0 < len(rows) < len(own) and batch.is_poisson)
            and (own.take(own.searchsorted(ordered), mode="clip") == ordered).all()
        ]
        unfinished = [b for b in fitting[-2:] if b.rows is not None and b.taken < len(b.rows)]
        found = next(iter(unfinished or fitting[-1:]), None)
        if found is None and last and last.rows is not None and len(last.rows) == len(rows):
            is_indirect = last.population != population and not last.is_counted
            is_indirect &= not (is_mask or self.state.has_units)
            return last if is_indirect and (not last.is_seen or last.altered is None) else None
        return found

    def picked(
        self, source: Any, rows: np.ndarray, draw: SeenBatch | None
    ) -> tuple[SeenBatch, np.ndarray]:
        """Record that a tensor or a data set gives these rows, and return those that it is to."""
        size, whole = len(source), digest(np.append(rows, len(source)))
        if isinstance(source, Tensor) and self.last_pick and self.last_pick[0] == whole:
            batch = self.last_pick[1]
        else:
            site, place, seed = self.bins.get(digest(np.append(np.sort(rows), size)), _NO_BIN)
            batch = draw or self._new(site or f"one of {size}", size, rows)
            if not draw:
                batch.bin, batch.seed, batch.width = place, seed, len(rows)
            batch.taken += len(rows)
        self.last_pick, self.last_size = (whole, batch), len(rows)
        self._taken_up(batch)
        batch.records = records = batch.records or self.tables.of(source, batch)
        if batch.rate is not None:
            self.ledger.drawn_tables.add(records.name)
        if batch.is_poisson and self.ledger.marked:
            self._follow_index(source, rows, batch, records)
        is_counted = batch.key[0] in self.spec.samplers or self.state.is_rank
        if is_counted and (batch.key == records.name or not records.columns):  # Not later masks.
            self.tables.count(source, records)
        elif is_counted and len(rows) and records.columns == {id(source)}:
            self.tables.verify(source, int(rows[0]), records)
        if self.state.is_rank and size == records.table.size == batch.population:
            records.picked.update(rows.tolist())
        if batch.is_poisson or not self.state.is_paired:
            return batch, rows
        if batch.altered is None:
            batch.altered = self._altered(batch, records, rows)
        return batch, batch.altered

    def _follow_index(
        self, source: Any, rows: np.ndarray, batch: SeenBatch, records: SeenTable
    ) -> None:
        """A draw may pick row numbers, and those the records. The census is then to read these."""
        if batch.rows is None or records.pool is not None:
            return
        if records.numbers is not None and np.array_equal(records.numbers[batch.rows], rows):
            is_index = len(rows) and 0 <= records.numbers.min() <= records.numbers.max() < len(
                source
            )
            if is_index and not np.array_equal(batch.rows, rows):
                records.pool = records.numbers
        elif getattr(source, "shape", ()) == (batch.population,) and not records.columns:
            is_integer = source.dtype in (torch.int64, torch.int32)
            records.numbers = as_array(source) if is_integer else None

    def _taken_up(self, batch: SeenBatch) -> None:
        if self.waiting and batch is self.waiting[-1]:
            self.waiting.pop()
        elif self.waiting and batch is self.waiting[0]:
            self.waiting.popleft()

    def _altered(self, batch: SeenBatch, records: SeenTable, rows: np.ndarray) -> np.ndarray:
        """The rows of a batch that no Poisson draw chose, in a paired run."""
        spec, rng = self.spec, self.state.rng(batch.key)
        if spec.other_batches if records.name in spec.private else spec.other_inputs:
            return rng.integers(max(2, batch.population // 10), size=len(rows))
        rows, place = spec.rows.get(batch.key, rows), spec.roles.get(batch.key, Role()).place
        if not (spec.keeps_shapes and spec.leave_out) or place is None or len(rows) < 2:
            return self._less_one(batch, rows, place)
        batch.zeroed, rows = (0, len(rows) // 2, len(rows) - 1)[place % 3], rows.copy()
        rows[batch.zeroed] = rows[batch.zeroed - 1]  # In case that its batch-mates depend on it.
        return rows

    def streamed(self) -> SeenBatch:
        return self._new("a stream", 0, None)

    def masks(self, batch: SeenBatch, table: Tensor) -> None:
        """A draw weights the rows of a whole table. Ranks must know whether theirs overlap."""
        if self.state.is_rank and batch.records is None and len(table) == batch.population:
            batch.records, batch.taken = self.tables.of(table, batch), batch.population
            self.tables.count(table, batch.records)

    def presumed(self, size: int | None = None) -> SeenBatch | None:
        """The latest draw, if its rows were picked unseen and could be an input of this size."""
        batch = self.recent[-1] if self.recent else None
        is_seen = batch and batch.is_seen and not self.state.has_units
        if batch is None or batch.rows is None or (is_seen and size is not None):
            return None
        is_masked = (size == batch.population or self.state.has_units) and not batch.is_counted
        return batch if size is None or size <= max(1, len(batch.rows)) or is_masked else None

    def count_in(self, step: NoisedStep, batches: frozenset[SeenBatch]) -> None:
        """Note that these batches reached the sums of `step`."""
        for batch in sorted(batches, key=lambda batch: batch.serial):
            if batch.key in step.batches:
                continue
            if batch.may_be_the_rest and not batch.is_seen:
                batch.rate = batch.rows = None
            if self.state.is_rank and not batch.is_foreign:
                self._note_own(batch)
            step.population = batch.population
            is_first, batch.is_counted = not step.batches, True
            self._taken_up(batch)
            step.batches += (batch.key,)
            step.norms = min((count for count in batch.norms.values() if count > 1), default=0)
            step.bin = batch.bin if is_first else None
            if batch.zeroed is not None:  # Each row must have its own loss.
                step.is_apart &= batch.losses == batch.width
            self.ledger.seeds.update([] if batch.seed is None else [batch.seed])
            if batch.records is None:
                batch.records = self.tables.stand_in(batch)
            is_new = batch.records.name not in step.tables
            step.tables += (batch.records.name,) * is_new
            self.ledger.tables.setdefault(batch.records.name, batch.records.table)
            if batch.rate is None or not (is_first or (is_new and step.rate is not None)):
                step.rate = None
            else:
                step.rate = max(step.rate or 0, batch.rate)
            self._count_uses(step, batch, batch.records.table)

    def _note_own(self, batch: SeenBatch) -> None:
        """Keep what shows whether ranks draw alike, and whether they take the same records."""
        earlier, seed = self.ledger.drawn.get(batch.key[0], (b"", batch.seed))
        self.ledger.drawn[batch.key[0]] = digest(earlier + digest(batch.rows)), seed
        is_part = batch.is_poisson and batch.rows is not None and batch.taken < len(batch.rows)
        if is_part and batch.records and batch.records.table.size == batch.population:
            self.partial.add(batch.records)

    def finish(self) -> None:
        for records in self.partial:
            records.table.taken = np.fromiter(records.picked, np.int64)

    def _count_uses(self, step: NoisedStep, batch: SeenBatch, table: SampledTable) -> None:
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
        is_needed = self.ledger.is_correlated or len(self.ledger.steps) <= 2 or self.state.is_rank
        if batch.key in self.spec.roles or (is_needed and batch.rate is None):
            step.rows = batch.rows if batch.altered is None else batch.altered


def key_of(label: Label | None) -> Key:
    """The step that a value belongs to."""
    batch = newest(label)
    return batch.key if batch else (ALL, label.age if label else 0)


def newest(label: Label | None) -> SeenBatch | None:
    return max(label.batches, key=lambda batch: batch.serial, default=None) if label else None
