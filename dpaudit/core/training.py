"""What passes between the game, a mechanism, a canary and an attack.

In every shape, R counts the runs of a block, P the parameters of one model and B the records of
a batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Clipping:
    """How gradients enter a sum. A mechanism clips canaries and real records alike."""

    norm: float = math.inf
    weights: np.ndarray | None = None
    """[R, B]: how often each run has each record, if not once."""

    def factors(self, squared_norms: Tensor) -> Tensor:
        """Each gradient's factor in the sum [R, B], from its squared norm [R, B]."""
        factors = squared_norms.rsqrt().mul_(self.norm).clamp_(max=1.0)
        return factors if self.weights is None else factors.mul_(factors.new_tensor(self.weights))


class Records(Protocol):
    """Anything with one loss per record: a data set under a model, or a crafted loss."""

    def __len__(self) -> int: ...

    def losses(self, parameters: Tensor, rows: np.ndarray) -> Tensor:
        """The losses [R, B] of the records `rows` [B] under `parameters` [R, P]."""

    def add_gradients(
        self, parameters: Tensor, rows: np.ndarray, clipping: Clipping, total: Tensor
    ) -> None:
        """Add the sum of those records' clipped gradients to `total` [R, P]."""


class Facts(Protocol):
    """What a mechanism may ask about the task when it declares its privacy event."""

    @property
    def records(self) -> int:
        """How many records both worlds share."""

    @property
    def dimension(self) -> int:
        """P."""


@dataclass(frozen=True)
class Schedule:
    """Under fixed batches, the canary joins every `period`-th step, at most `limit` times."""

    period: int = 1
    limit: int | None = None

    def insertions(self, steps: int) -> int:
        """How often the canary joins the first `steps` steps."""
        count = steps // self.period
        return count if self.limit is None else min(count, self.limit)

    def joins(self, step: int) -> bool:
        """Whether the canary is in the step with this index, counted from 0."""
        return self.insertions(step + 1) > self.insertions(step)


@dataclass(frozen=True)
class Canary:
    """The record that differs between the worlds, fixed before training.

    Under add/remove adjacency `records` holds one record, which members have. Under replace-one
    it holds two: the members' and then the non-members'. It may be a function of the step's
    index, but it never sees an earlier iterate.
    """

    records: Records | Callable[[int], Records]

    def at(self, step: int) -> Records:
        return self.records(step) if callable(self.records) else self.records


@dataclass(frozen=True)
class Block:
    """All that a mechanism is given to train R models. Membership appears only in `weights`."""

    start: Tensor
    """[P]: the parameters that every run starts from."""
    shared: Records
    """The records of both worlds."""
    canary: Canary
    weights: np.ndarray
    """[R, slots, versions]: the weight of each of the canary's records in each run. Each slot is
    sampled as one record of the data set, and its versions are what the worlds put there."""
    schedule: Schedule
    stops: Sequence[int]
    """The numbers of steps after which to release the models, ascending."""
    public: np.random.Generator
    """The same stream in every block of an audit."""
    private: np.random.Generator
    """This block's own stream, for noise and for whatever the accountant averages over."""

    @property
    def runs(self) -> int:
        return len(self.weights)


@dataclass(frozen=True)
class Release:
    """What an attack sees of R runs that stopped after `steps` steps."""

    parameters: Tensor
    """[R, P]"""
    steps: int


Attack = Callable[[Release], "Tensor"]
"""From a release to one score [R] per run, higher for a member. It must score each run alone."""
