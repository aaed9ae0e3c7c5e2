"""A table and a batch, as they are known inside a run."""

import collections
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dpaudit.tracing.ledger import Bin, Dependency, Key, SampledTable
from dpaudit.tracing.watch.census import Census
from dpaudit.tracing.watch.labels import DATA, Label


@dataclass(eq=False)
class SeenTable:
    """A table, as it is known inside the run. Its name is the key of its first batch."""

    name: Key
    table: SampledTable
    line: str
    pool: np.ndarray | None = None
    census: Census = field(default_factory=Census)
    columns: set[Any] = field(default_factory=set)
    numbers: np.ndarray | None = None
    """Its first column, if that could hold the row numbers of another table."""
    picked: set[int] = field(default_factory=set)
    """The rows that a rank has taken."""


@dataclass(eq=False)
class SeenBatch:
    key: Key
    serial: int
    population: int
    rows: np.ndarray | None
    """In ascending order if a Poisson draw chose them. None for a stream."""
    rate: float | None = None
    records: SeenTable | None = None
    taken: int = 0
    """The number of its rows that have been picked."""
    is_seen: bool = False
    """Whether tensors were seen to be made of its rows."""
    is_fetched: bool = False
    is_counted: bool = False
    altered: np.ndarray | None = None
    bin: Bin | None = None
    width: int = 0
    """Its number of rows with any padding, if no Poisson draw chose it."""
    zeroed: int | None = None
    """The place of the record that is left out by making its gradient zero."""
    losses: int = 0
    """The number of losses that were differentiated for it then."""
    norms: collections.Counter[str] = field(default_factory=collections.Counter)
    """The number of norms that each place took of it, for a sampler's first batches."""
    seed: int | None = None
    """Of the generator behind a sampler's first draw."""
    order: np.ndarray | None = None
    """The permutation that begins with its rows, if a binomial size and a choice drew it."""
    may_be_the_rest: bool = False
    """Whether its rows may be those that are passed over, as with `uniform > rate`."""
    is_foreign: bool = False
    """Whether another rank drew it."""
    pool: np.ndarray | None = None
    """The part of the table that it was drawn from, in which `rows` are places."""

    @property
    def is_poisson(self) -> bool:
        return self.rate is not None and self.rate < 1

    def rows_in(self, size: int) -> np.ndarray | None:
        """Its rows in a table of this size, if it can be of that."""
        if self.pool is None or self.rows is None:
            return self.rows if self.population == size else None
        return self.pool[self.rows] if self.pool[-1] < size else None

    def is_padded_by(self, rows: np.ndarray) -> bool:
        """Whether these are its last rows and then padding, which is meant to have no weight."""
        if self.rows is None or not self.is_poisson or self.pool is not None:
            return False
        if (left := len(self.rows) - self.taken) > 0:
            return left < len(rows) and bool(np.isin(rows[:left], self.rows).all())
        following = () if self.order is None else self.order[self.taken :][: len(rows)]
        is_padding = len(rows) > 1 and (not np.ptp(rows) or np.array_equal(rows, following))
        return is_padding and not self.is_counted

    @property
    def label(self) -> Label:
        name, line = (self.records.name, self.records.line) if self.records else (self.key[0], "")
        return Label(DATA, frozenset([self]), frozenset([Dependency("rows", name, line)]))
