"""The epsilon of steps that ran, for the record that they cost the most."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dpaudit.accountants import Accounting, fixed_size, schedules
from dpaudit.core.events import Schedule
from dpaudit.tracing.ledger import Ledger, Segment, Step, Table

_MOST_GROUPS = 8


@dataclass(frozen=True)
class Measured:
    """A step, with what was measured of its noise multiplier."""

    step: Step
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

    @property
    def irregular(self) -> list[Step]:
        """The steps whose batches no Poisson draw chose."""
        return [one.step for one in self.steps if one.step.rate is None and one.step.batches]

    @cached_property
    def schedule(self) -> Schedule:
        own = ((one.least, one.step.rate or 1.0, 1) for one in self.steps)
        return schedules.merged([*self.earlier, *own])

    @cached_property
    def unamplified_mu(self) -> float:
        """The Gaussian-DP parameter that holds for these batches, whatever their law."""
        squares = [event.unamplified_mu**2 for event in schedules.merged(self.earlier)]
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

    def upper(self, delta: float) -> Accounting:
        if self.irregular:
            return schedules.unamplified(self.unamplified_mu, delta)
        return schedules.account(self.schedule, delta)

    def lower(self, delta: float) -> float:
        """A lower bound for an observer of every step, on the worst data."""
        own = [one for one in self.steps if one.step.rate and math.isfinite(one.most)]
        stretches = [*self.earlier, *((one.most, one.step.rate or 0, 1) for one in own)]
        poisson = schedules.lower_bound(schedules.merged(stretches), delta)
        return max(poisson, self._shuffling_bound(delta)) if self.is_certain else 0.0

    @property
    def table(self) -> Table:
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
    groups, is_certain = _sharing([census.tables.get(n) or watch.tables[n] for n in names])
    found = {}
    for group in groups:
        held = {names[index] for index in group}
        own = [one for one in steps if not one.step.tables or held & set(one.step.tables)]
        spending = Spending(own, watch, earlier, is_certain)
        found[spending.schedule, (spending.irregular and spending.unamplified_mu) or 0] = spending
    if len(found) > _MOST_GROUPS:  # Too many to account for one by one.
        return Spending(steps, watch, earlier, False)
    if len(found) == 1:
        return next(iter(found.values()))
    return max(found.values(), key=lambda one: one.upper(delta).epsilon)


def _sharing(tables: Sequence[Table]) -> tuple[list[frozenset[int]], bool]:
    """Each largest set of tables that have a record in common, and whether that is known."""
    everything = [frozenset(range(len(tables)))]
    if len(tables) < 2:
        return everything, True
    if len({table.root for table in tables}) == 1 and all(t.members is not None for t in tables):
        records, is_certain = [table.members for table in tables], True
    elif all(table.digests is not None for table in tables):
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
