"""Balls-in-bins sampling, and the correlated noise that it makes room for."""

import functools
import hashlib
import math
import os
from collections.abc import Iterator
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from dpaudit.core import memory
from dpaudit.core.errors import AuditError, suggestion
from dpaudit.core.events import AllocationEvent, Event
from dpaudit.core.training import Block, Schedule, TaskInfo
from dpaudit.mechanisms import sampling
from dpaudit.mechanisms.batches import BatchMechanism
from dpaudit.mechanisms.factorisations import STRATEGIES
from dpaudit.mechanisms.sampling import Batch
from dpaudit.mechanisms.strategies import Matrix, StrategyMatrix

BINS = "balls-in-bins"
_KEYS = ("batches_per_epoch", "epochs", "bands")
_MOST_BINS, _MOST_STEPS = 5000, 100_000


class BinsMechanism(BatchMechanism):
    alternatives: ClassVar = (*BatchMechanism.alternatives, ("steps", "epochs"))

    sampling: Literal["fixed", "poisson", "shuffle", "balls-in-bins"] = Field(  # type: ignore[assignment]
        "fixed", description="fixed | poisson | shuffle | balls-in-bins"
    )
    batches_per_epoch: int | None = Field(
        None, ge=1, le=_MOST_BINS, description="balls-in-bins: the bins, in place of batch_size"
    )
    epochs: int | None = Field(None, ge=1, description="balls-in-bins: in place of steps")
    strategy: str | None = Field(
        None, description=f"balls-in-bins: {' | '.join(STRATEGIES)} | a matrix's path"
    )
    bands: int | None = Field(
        None, ge=1, le=1024, description="of the strategy, 4 by default; for blt, its buffers"
    )

    @model_validator(mode="after")
    def _fits_the_sampling(self) -> Self:
        if self.sampling != BINS:
            given = [key for key in _KEYS if getattr(self, key)]
            if given := given + ["strategy"] * (self.strategy not in (None, "identity")):
                raise ValueError(f'{given[0]}: this key needs sampling = "{BINS}".')
        elif self.batches_per_epoch is None:
            raise ValueError(f"batches_per_epoch: {BINS} sampling needs this key.")
        elif self.adjacency != "add-remove":
            raise ValueError(f"adjacency: {BINS} sampling is accounted for add-remove only.")
        else:
            vars(self)["steps"] = self.epochs * self.bins if self.epochs else self.steps
            if self.steps > _MOST_STEPS:
                raise ValueError(f"epochs: {BINS} sampling is limited to {_MOST_STEPS:,} steps.")
        return self

    @property
    def bins(self) -> int:
        return self.batches_per_epoch or 1

    def stated(self) -> dict[str, Any]:
        unused = ("batch_size", "sample_rate") if self.sampling == BINS else ()
        return {key: value for key, value in super().stated().items() if key not in unused}

    @functools.cached_property
    def matrix(self) -> StrategyMatrix:
        """The one C that both the noise and the privacy event are made from."""
        name = self.strategy or "identity"
        if name.lower() in STRATEGIES:
            return STRATEGIES[name.lower()](min(self.bands or 4, self.steps), self.steps, self.bins)
        if not os.path.isfile(name):
            hint = suggestion(name, STRATEGIES)
            raise AuditError(f"mechanism.strategy: {name!r} is no built-in name or file. {hint}")
        return Matrix.read(name, self.steps)

    def stopped_after(self, steps: int) -> Self:
        stopped = super().stopped_after(steps)
        if self.sampling == BINS:
            vars(stopped)["matrix"] = self.matrix  # The whole run's, not one made for fewer steps.
        return stopped

    def divisor(self, records: int) -> float:
        return records / self.bins if self.sampling == BINS else super().divisor(records)

    def batches(self, block: Block) -> Iterator[Batch]:
        return (
            sampling.binned(block, self.bins) if self.sampling == BINS else super().batches(block)
        )

    def participation(self) -> np.ndarray:
        """[steps, bins]: 1 where a step uses a bin."""
        memory.require(24 * self.steps * self.bins, "mechanism.epochs", "accounting for this many")
        return (np.arange(self.steps)[:, None] % self.bins == np.arange(self.bins)).astype(float)

    def event(self, facts: TaskInfo) -> Event:
        if self.sampling != BINS:
            return super().event(facts)
        if facts.schedule != Schedule():
            raise AuditError(f"adversary.period: under {BINS} the canary's bin sets its steps.")
        means = self.matrix.times(self.participation())
        digest = hashlib.sha256(means.round(9).tobytes()).hexdigest()
        name = os.path.basename(self.strategy or "identity")
        return AllocationEvent(self.noise_multiplier, self.steps, self.bins, name, digest, means)

    def footprint(self, facts: TaskInfo, width: int) -> int:
        buffers = self.matrix.buffers if self.sampling == BINS else 0
        return super().footprint(facts, width) + buffers * facts.dimension

    def assumptions(self, facts: TaskInfo) -> list[str]:
        if self.sampling != BINS:
            return super().assumptions(facts)
        return [
            f"Each record falls in one of {self.bins} bins, once, and they are used in turn for "
            f"{math.ceil(self.steps / self.bins)} epochs. The canary's bin is secret and drawn "
            "in each run; the other records' bins are public and shared by all runs."
        ]
