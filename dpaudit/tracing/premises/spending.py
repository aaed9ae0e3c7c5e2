"""The epsilon of steps that ran, for the record that they cost the most."""

import hashlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dpaudit import accountants
from dpaudit.accountants import Accounting, fixed_size, schedules
from dpaudit.core.events import AllocationEvent, NoiseSchedule, UnitEvent
from dpaudit.tracing.ledger import ALL, Ledger, NoisedStep, SampledTable, Segment

_MOST_GROUPS = 8
_APART = 1e-4  # What rounding leaves in a strategy where it has no entry.


@dataclass(frozen=True)
class Measured:
    """A step, with what was measured of its noise multiplier."""

    step: NoisedStep
    least: float
    most: float
    """Infinite unless real records bound it."""


@dataclass(frozen=True)
class Spending:
    """Steps that can all hold one record, after the `earlier` ones of a run that was resumed."""

    steps: Sequence[Measured]
    watch: Ledger
    earlier: Sequence[Segment] = ()
    is_certain: bool = True
    """Whether some record is known to be in all their tables."""
    records: tuple[int, int] = (1, 1)
    """The least and the most rows that the costliest user can have in those tables. A record
    that several ranks can draw counts as one row for each."""

    @cached_property
    def columns(self) -> np.ndarray | None:
        """Their columns of the strategy matrix, each times its step's shift."""
        if self.watch.strategy is None:
            return None
        shifts = np.array([1 / one.least if one.least else math.inf for one in self.steps])
        return self.watch.strategy[:, [one.step.index for one in self.steps]] * shifts

    @cached_property
    def is_correlated(self) -> bool:
        """Whether two of them share noise. Bands that are narrower than their gaps do not."""
        if self.watch.strategy is None:
            return False
        columns = abs(self.watch.strategy[:, [one.step.index for one in self.steps]])
        return bool(np.triu(columns.T @ columns, 1).max() > _APART)

    @property
    def shares_a_sum(self) -> bool:
        """Whether two of them are parts of one noised sum."""
        keys = {one.step.key for one in self.steps}
        return any(one.step.pooled & keys for one in self.steps)

    @property
    def is_plain(self) -> bool:
        """Whether they are Poisson DP-SGD."""
        return not (self.irregular or self.is_correlated) and self.records[1] == 1

    @cached_property
    def bins(self) -> AllocationEvent | None:
        """Their privacy event, if they take the bins of one random allocation."""
        bins = [one.step.bin for one in self.steps if one.step.bin]
        is_one = len(bins) == len(self.steps) and len({one.allocation for one in bins}) == 1
        if not is_one or self.earlier or self.records[1] > 1:
            return None
        columns = self.columns
        columns = np.diag([1 / one.least for one in self.steps]) if columns is None else columns
        if not np.isfinite(columns).all() or columns.min() < -_APART * columns.max():
            return None  # The accountants' proof needs a strategy with no negative entry.
        means = abs(columns) @ np.eye(bins[0].bins)[[one.place for one in bins]]
        digest = hashlib.sha256(means.tobytes()).hexdigest()
        return AllocationEvent(1.0, len(means), bins[0].bins, "measured", digest, means)

    @property
    def irregular(self) -> list[NoisedStep]:
        """The steps whose batches no Poisson draw chose."""
        return [one.step for one in self.steps if one.step.rate is None and one.step.batches]

    @cached_property
    def schedule(self) -> NoiseSchedule:
        own = ((one.least, one.step.rate or 1.0, 1) for one in self.steps)
        return schedules.merged([*self.earlier, *own])

    @cached_property
    def unamplified_mu(self) -> float:
        """The Gaussian-DP parameter that holds for these batches, whatever their law."""
        squares = [event.unamplified_mu**2 for event in schedules.merged(self.earlier)]
        if self.is_correlated:
            return math.sqrt(sum(squares) + self._correlated_square())
        for names in {one.step.tables for one in self.steps}:
            own = [one for one in self.steps if one.step.tables == names]
            uses = [self.watch.tables[name].uses for name in names]
            is_counted = bool(uses) and not any(one is None for one in uses)
            most = sum(int(one.max()) for one in uses if one is not None) if is_counted else None
            repeats = max(one.step.repeats * (len(names) or 1) for one in own)
            if most is not None and most > len(own):
                repeats = max(repeats, max(len(one.step.batches) for one in own))
            shifts = sorted((1 / one.least if one.least else math.inf for one in own), reverse=True)
            total = sum(shift**2 for shift in shifts[:most])
            squares.append(total * repeats * (repeats if most is None or most > len(own) else 1))
        return math.sqrt(sum(squares))

    def _correlated_square(self) -> float:
        """The largest squared length of the summed columns that one record can be in."""
        assert self.columns is not None
        products, steps = abs(self.columns.T @ self.columns), [one.step for one in self.steps]
        if any(s.rate or s.rows is None or s.tables != steps[0].tables[:1] for s in steps):
            return (
                float(products.sum()) * max(step.repeats * len(step.batches) for step in steps) ** 2
            )
        size = self.table.size
        counts = np.array(
            [np.bincount(s.rows, minlength=size) for s in steps if s.rows is not None]
        )
        patterns = np.unique(counts, axis=1)
        return float(((products @ patterns) * patterns).sum(0).max())

    def upper(self, delta: float) -> Accounting:
        most = self.records[1]
        if self.bins:
            return accountants.account(self.bins, delta)
        if self.irregular or self.is_correlated:
            return schedules.unamplified(most * self.unamplified_mu, delta)
        if most > 1 and self.schedule:
            worst, *others = self.schedule
            worst = schedules.coarsened(self.schedule, False, 1)[0] if others else worst
            return accountants.account(UnitEvent(worst, most), delta)
        return schedules.account(self.schedule, delta)

    def lower(self, delta: float) -> float:
        """A lower bound for an observer of every step, on the worst data."""
        own = [one for one in self.steps if one.step.rate and math.isfinite(one.most)]
        if self.is_correlated or self.bins:
            return 0.0
        least = self.records[0]  # A user is in a batch, with one row or more, at this rate.
        rates = [
            1 - (1 - (one.step.rate or 0)) ** least if least > 1 else one.step.rate for one in own
        ]
        stretches = [*self.earlier, *((o.most, q or 0, 1) for o, q in zip(own, rates, strict=True))]
        poisson = schedules.lower_bound(schedules.merged(stretches), delta)
        return max(poisson, self._shuffling_bound(delta)) if self.is_certain else 0.0

    @property
    def table(self) -> SampledTable:
        """That of the first batch that no Poisson draw chose."""
        return self.watch.tables[self.irregular[0].tables[0]]

    @property
    def fixed_size(self) -> int | None:
        """The size of the batches, if it is fixed but for an epoch's last."""
        sizes = {step.size for step in self.irregular}
        return max(sizes) if 0 < len(sizes) <= 2 and 0 < max(sizes) < self.table.size else None

    @property
    def is_shuffled(self) -> bool:
        size = self.fixed_size
        return bool(size) and self.table.disjoint_steps >= min(
            len(self.irregular), self.table.size // (size or 1)
        )

    def _shuffling_bound(self, delta: float) -> float:
        if not self.irregular or (size := self.fixed_size) is None:
            return 0.0
        full = [one for one in self.steps if one.step.rate is None and one.step.size == size]
        epoch = full[: min(self.table.size // size, max(1, self.table.disjoint_steps))]
        noise, records = max(one.most for one in full), self.table.size
        if not math.isfinite(noise):
            return 0.0
        if self.is_shuffled:
            return fixed_size.shuffled(noise, len(epoch), size / records, delta)
        rate = -math.expm1(size * math.log1p(-1 / records))
        return fixed_size.independent(noise, len(full), rate, delta)


def costliest(
    steps: Sequence[Measured],
    watch: Ledger,
    census: Ledger,
    earlier: Sequence[Segment],
    delta: float,
) -> Spending:
    """The steps that spend the most on one record. `census` is a run that read the tables."""
    names = list(dict.fromkeys(name for one in steps for name in one.step.tables))
    tables = [census.tables.get(name) or watch.tables[name] for name in names]
    records = _records(tables, census) if ALL not in names else (1, 1)
    records = max(records[0], watch.copies[0]), records[1] * watch.copies[1]
    groups, is_certain = _sharing(tables)
    if records[1] > 1:  # One user may have rows in every table.
        groups, is_certain = [frozenset(range(len(tables)))], is_certain and len(groups) == 1
    found = {}
    for group in groups:
        held = {names[index] for index in group}
        own = [one for one in steps if not one.step.tables or held & set(one.step.tables)]
        spending = Spending(own, watch, earlier, is_certain, records)
        found[spending.schedule, 0 if spending.is_plain else round(spending.unamplified_mu, 4)] = (
            spending
        )
    if len(found) > _MOST_GROUPS:  # Too many to account for one by one.
        return Spending(steps, watch, earlier, False, records)
    if len(found) == 1:
        return next(iter(found.values()))
    return max(found.values(), key=lambda one: one.upper(delta).epsilon)


def _records(tables: Sequence[SampledTable], census: Ledger) -> tuple[int, int]:
    """The least and the most rows that the largest user can have in one of the tables."""
    units, found = census.units, [(1, 1)]
    for table in tables if units else ():
        assert units is not None
        marked = census.marked.get(len(units.of_rows), ())
        rows = np.isin(marked, () if table.first_cells is None else table.first_cells)
        if table.size == units.count:
            continue  # The users themselves are sampled.
        if table.size == len(units.of_rows) or rows.sum() == table.size:
            sizes = (
                units.sizes
                if table.size == len(units.of_rows)
                else np.bincount(units.of_rows[rows])
            )
            found.append((int(sizes.max()),) * 2)
        else:
            found.append((-(-table.size // units.count), int(units.sizes.max())))
    return max(least for least, _ in found), max(most for _, most in found)


def _sharing(tables: Sequence[SampledTable]) -> tuple[list[frozenset[int]], bool]:
    """Each largest set of tables that have a record in common, and whether that is known."""
    everything = [frozenset(range(len(tables)))]
    if len(tables) < 2:
        return everything, True
    if len({table.root for table in tables}) == 1 and all(t.members is not None for t in tables):
        records, is_certain = [table.members for table in tables], True
    elif all(table.digests is not None for table in tables):
        pairs = itertools.combinations({t.digests.tobytes(): t for t in tables}.values(), 2)  # type: ignore[union-attr]
        if any(first.columns & second.columns for first, second in pairs):
            return everything, False  # The same records, in another form.
        records, is_certain = [t.digests for t in tables], all(t.is_distinctive for t in tables)
    else:
        return everything, False
    distinct = [np.unique(one) for one in records]  # type: ignore[arg-type]
    known, marks = (
        np.unique(np.concatenate(distinct)),
        np.random.default_rng(0).integers(2**50, size=len(tables)),
    )
    signatures = np.zeros(len(known), np.int64)
    for mark, some in zip(marks, distinct, strict=True):
        signatures[known.searchsorted(some)] += mark
    examples = known[np.unique(signatures, return_index=True)[1]]
    holds = np.array([np.isin(examples, some) for some in distinct])
    groups = {frozenset(np.flatnonzero(column).tolist()) for column in holds.T}
    return [one for one in groups if not any(one < other for other in groups)], is_certain
