"""The recipe's keys for sampling that keeps a record's steps apart, and for correlated noise."""

import functools
import os
from typing import ClassVar, Literal, Self, get_args

from pydantic import Field, model_validator

from dpaudit.core.errors import AuditError, suggestion
from dpaudit.mechanisms.batches import BatchMechanism
from dpaudit.mechanisms.factorisations import STRATEGIES
from dpaudit.mechanisms.noise import Noise
from dpaudit.mechanisms.separated import BallsInBinsSampling, MinSepSampling, RandomAllocation
from dpaudit.mechanisms.strategies import Matrix, StrategyMatrix

_BINS, _MIN_SEP = BallsInBinsSampling.name, MinSepSampling.name
_Sampling = Literal[
    "fixed", "poisson", "shuffle", "balls-in-bins", "random-allocation", "b-min-sep"
]
_NEEDS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("batches_per_epoch", "epochs"), (_BINS, RandomAllocation.name, _MIN_SEP)),
    **dict.fromkeys(("bands", "strategy"), (_BINS, _MIN_SEP)),
    "min_sep": (_MIN_SEP,),
}
"""The samplings that have each of these keys."""
_MOST_BINS = 5000
_MOST_STEPS = 100_000


class BinsMechanism(BatchMechanism):
    """A batch mechanism that can also be a matrix mechanism, under balls-in-bins or b-min-sep."""

    alternatives: ClassVar = (*BatchMechanism.alternatives, ("steps", "epochs"))

    sampling: _Sampling = Field("fixed", description=" | ".join(get_args(_Sampling)))  # type: ignore[assignment]
    batches_per_epoch: int | None = Field(
        None, ge=1, le=_MOST_BINS, description="the bins, in place of batch_size"
    )
    epochs: int | None = Field(None, ge=1, description="with bins: in place of steps")
    strategy: str | None = Field(
        None, description=f"of the noise: {' | '.join(STRATEGIES)} | a matrix's path"
    )
    bands: int | None = Field(
        None, ge=1, le=1024, description="of the strategy, 4 by default; for blt, its buffers"
    )
    min_sep: int | None = Field(
        None, ge=1, le=_MOST_BINS, description="b-min-sep: steps between uses, by default the bands"
    )

    @model_validator(mode="after")
    def _fits_the_sampling(self) -> Self:
        has_bins = self.sampling in (_BINS, RandomAllocation.name)
        for key, samplings in _NEEDS.items():
            if getattr(self, key) not in (None, "identity") and self.sampling not in samplings:
                raise ValueError(f'{key}: this key needs sampling = "{samplings[0]}".')
        if not has_bins and self.sampling != _MIN_SEP:
            return self
        if self.batches_per_epoch is None and (has_bins or self.epochs):
            what = f"{self.sampling} sampling" if has_bins else "epochs"
            raise ValueError(f"batches_per_epoch: {what} needs this key.")
        sized = self.model_fields_set & {"batch_size", "sample_rate"}
        if self.sampling == _MIN_SEP and self.batches_per_epoch and sized:
            raise ValueError(f"batches_per_epoch: give either this or {min(sized)}, not both.")
        if self.sampling == _MIN_SEP and self.min_sep is None:
            is_independent = (self.strategy or "identity").lower() == "identity"
            vars(self)["min_sep"] = self.bands or (1 if is_independent else 4)
        if self.adjacency != "add-remove":
            raise ValueError(f"adjacency: {self.sampling} is accounted for add-remove only.")
        if self.epochs and self.batches_per_epoch:
            vars(self)["steps"] = self.epochs * self.batches_per_epoch
        if self.steps > _MOST_STEPS:
            raise ValueError(f"epochs: {self.sampling} is limited to {_MOST_STEPS:,} steps.")
        return self

    @functools.cached_property
    def matrix(self) -> StrategyMatrix:
        """The strategy matrix C, from which both the noise and the privacy event are made."""
        name = self.strategy or "identity"
        if name.lower() in STRATEGIES:
            bands = min(self.bands or self.min_sep or 4, self.steps)
            return STRATEGIES[name.lower()](
                bands, self.steps, self.min_sep or self.batches_per_epoch or 1
            )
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
