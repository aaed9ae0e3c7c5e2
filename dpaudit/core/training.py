"""What passes between the game, a mechanism, a canary and an attack.

In every shape, R counts the runs of a block, P the parameters of one model and B the records of
a batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

from dpaudit.core.events import Curvature

ThreatModel = Literal["final-model", "known-directions", "transcript"]
"""What the attack sees: the final parameters; those and every step's random directions; or
those and every step's noisy sum."""


@dataclass(frozen=True)
class Clipping:
    """How gradients enter a sum. A mechanism clips canaries and real records alike."""

    norm: float = math.inf
    weights: np.ndarray | None = None
    """[R, B]: how often each run has each record, if not once."""
    tensors: tuple[int, ...] = ()
    """For per-layer clipping: the sizes of the tensors, each of which is held to `norm`."""
    scale: Callable[[Tensor], Tensor] | None = None
    """From the gradients' norms to their factors, in place of min(1, `norm` / their norm)."""

    def __getitem__(self, part: tuple[slice, slice]) -> Clipping:
        """The clipping of some of the runs and records."""
        return self if self.weights is None else replace(self, weights=self.weights[part])

    def factors(self, squared_norms: Tensor) -> Tensor:
        """Each gradient's factor in the sum [R, B], from its squared norm [R, B]."""
        if self.scale is None:
            factors = squared_norms.rsqrt().mul_(self.norm).clamp_(max=1.0)
        else:
            factors = self.scale(squared_norms.sqrt()).expand_as(squared_norms).clone()
        return factors if self.weights is None else factors.mul_(factors.new_tensor(self.weights))

    def by_tensor(self, squared_norms: Sequence[Tensor]) -> list[Tensor]:
        """Each tensor's factors [R, B], from each tensor's squared norms."""
        if self.tensors:
            return [self.factors(norms) for norms in squared_norms]
        return [self.factors(sum(squared_norms[1:], squared_norms[0]))] * len(squared_norms)


class Records(Protocol):
    """Anything with one loss per record: a data set under a model, or a crafted loss."""

    def __len__(self) -> int: ...

    def losses(self, parameters: Tensor, rows: np.ndarray) -> Tensor:
        """The losses [R, B] of the records `rows` [B] under `parameters` [R, P]."""

    def add_gradients(
        self, parameters: Tensor, rows: np.ndarray, clipping: Clipping, total: Tensor
    ) -> None:
        """Add the sum of those records' clipped gradients to `total` [R, P]."""


@dataclass(frozen=True)
class Copies:
    """`count` identical records. Samplers draw how many join a batch, and clip just one."""

    record: Records
    count: int

    def __len__(self) -> int:
        return self.count

    def losses(self, parameters: Tensor, rows: np.ndarray) -> Tensor:
        return self.record.losses(parameters, np.zeros_like(rows))

    def add_gradients(
        self, parameters: Tensor, rows: np.ndarray, clipping: Clipping, total: Tensor
    ) -> None:
        self.record.add_gradients(parameters, np.zeros_like(rows), clipping, total)


@dataclass(frozen=True)
class InsertionSchedule:
    """The canary's steps under fixed batches: every `period`-th, at most `limit` times."""

    period: int = 1
    limit: int | None = None

    def insertions(self, steps: int) -> int:
        """How often the canary joins the first `steps` steps."""
        count = steps // self.period
        return count if self.limit is None else min(count, self.limit)

    def joins(self, step: int) -> bool:
        """Whether the canary is in the step with this index, counted from 0."""
        return self.insertions(step + 1) > self.insertions(step)


class TaskInfo(Protocol):
    """What a mechanism may ask about an audit when it declares its privacy event."""

    @property
    def records(self) -> int:
        """The number of private records."""

    @property
    def identical(self) -> bool:
        """Whether the shared records are `Copies`."""

    @property
    def dimension(self) -> int:
        """P, the number of parameters."""

    @property
    def schedule(self) -> InsertionSchedule: ...

    @property
    def threat_model(self) -> ThreatModel: ...

    @property
    def canaries(self) -> int:
        """The number in each model, as the recipe gives it."""

    def curvature(self, radius: float, left_out: int = 1) -> Curvature | None:
        """The constants of all losses but `left_out`, on this ball, if the task knows them."""


@dataclass(frozen=True)
class Canary:
    """The record that differs between the worlds, fixed before training.

    Under add/remove adjacency `records` holds one record for each slot, which members have. Under
    replace-one it holds two: the members' and then the non-members'. It may be a function of the
    step's index, but it never sees an earlier iterate.
    """

    records: Records | Callable[[int], Records]

    def at(self, step: int) -> Records:
        """The canary's records in the step with this index."""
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
    schedule: InsertionSchedule
    stops: Sequence[int]
    """The numbers of steps after which to release the models, ascending."""
    public: np.random.Generator
    """The same stream in every block of an audit."""
    private: np.random.Generator
    """This block's own stream, for noise and for whatever the accountant averages over."""
    threat_model: ThreatModel = "final-model"
    public_records: Records | None = None
    """Records that need no protection."""
    labels: np.ndarray | None = None
    """The class of each shared record, if they have classes."""
    tensors: tuple[int, ...] = ()
    """The sizes of the model's tensors, which total P."""

    @property
    def runs(self) -> int:
        return len(self.weights)


@dataclass(frozen=True)
class Release:
    """What an attack sees of R runs that stopped after `steps` steps."""

    parameters: Tensor
    """[R, P]: the models."""
    steps: int
    directions: Tensor | None = None
    """[R, steps, K, P]: each step's random draws, under the threat model "known-directions".

    PAZO makes its directions from these and its public gradients. For its subspace variants, the
    last axis has one weight for each of those gradients.
    """
    transcript: Sequence[Tensor] | None = None
    """Each step's noisy sum [R, P], under the threat model "transcript"."""


Attack = Callable[[Release], "Tensor"]
"""From a release to one score [R] per run, or [R, canaries], higher for a member. It must score
each run alone."""
