"""The recipe's keys for sampling by bins, and for the correlated noise that fixed bins allow."""

import functools
import os
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from dpaudit.core.errors import AuditError, suggestion
from dpaudit.mechanisms.batches import BatchMechanism
from dpaudit.mechanisms.factorisations import STRATEGIES
from dpaudit.mechanisms.noise import Noise
from dpaudit.mechanisms.samplers import BallsInBinsSampling, RandomAllocation
from dpaudit.mechanisms.strategies import Matrix, StrategyMatrix

_BINS = BallsInBinsSampling.name
_MOST_BINS = 5000
_MOST_STEPS = 100_000


class BinsMechanism(BatchMechanism):
    """A batch mechanism that can also be a matrix mechanism, under balls-in-bins sampling."""

    alternatives: ClassVar = (*BatchMechanism.alternatives, ("steps", "epochs"))

    sampling: Literal["fixed", "poisson", "shuffle", "balls-in-bins", "random-allocation"] = Field(  # type: ignore[assignment]
        "fixed", description="fixed | poisson | shuffle | balls-in-bins | random-allocation"
    )
    batches_per_epoch: int | None = Field(
        None, ge=1, le=_MOST_BINS, description="the bins, in place of batch_size"
    )
    epochs: int | None = Field(None, ge=1, description="with bins: in place of steps")
    strategy: str | None = Field(
        None, description=f"balls-in-bins: {' | '.join(STRATEGIES)} | a matrix's path"
    )
    bands: int | None = Field(
        None, ge=1, le=1024, description="of the strategy, 4 by default; for blt, its buffers"
    )

    @model_validator(mode="after")
    def _fits_the_sampling(self) -> Self:
        has_bins = self.sampling in (_BINS, RandomAllocation.name)
        given = [] if has_bins else [k for k in ("batches_per_epoch", "epochs") if getattr(self, k)]
        if self.sampling != _BINS and self.bands:
            given.append("bands")
        if self.sampling != _BINS and self.strategy not in (None, "identity"):
            given.append("strategy")
        if given:
            raise ValueError(f'{given[0]}: this key needs sampling = "{_BINS}".')
        if not has_bins:
            return self
        if self.batches_per_epoch is None:
            raise ValueError(f"batches_per_epoch: {self.sampling} sampling needs this key.")
        if self.adjacency != "add-remove":
            raise ValueError(f"adjacency: {self.sampling} is accounted for add-remove only.")
        if self.epochs:
            vars(self)["steps"] = self.epochs * self.batches_per_epoch
        if self.steps > _MOST_STEPS:
            raise ValueError(f"epochs: {self.sampling} is limited to {_MOST_STEPS:,} steps.")
        return self

    @functools.cached_property
    def matrix(self) -> StrategyMatrix:
        """The strategy matrix C, from which both the noise and the privacy event are made."""
        name = self.strategy or "identity"
        if name.lower() in STRATEGIES:
            bands = min(self.bands or 4, self.steps)
            return STRATEGIES[name.lower()](bands, self.steps, self.batches_per_epoch or 1)
        if not os.path.isfile(name):
            hint = suggestion(name, STRATEGIES)
            raise AuditError(f"mechanism.strategy: {name!r} is no built-in name or file. {hint}")
        return Matrix.read(name, self.steps)

    @property
    def step_noise(self) -> Noise:
        if not self.sampler.allows_correlated_noise:
            return super().step_noise
        name = os.path.basename(self.strategy or "identity")
        return Noise(self.noise_multiplier, self.adjacency, self.matrix, name)

    def stopped_after(self, steps: int) -> Self:
        stopped = super().stopped_after(steps)
        if self.sampler.allows_correlated_noise:
            vars(stopped)["matrix"] = self.matrix  # The whole run's, not one made for fewer steps.
        return stopped
