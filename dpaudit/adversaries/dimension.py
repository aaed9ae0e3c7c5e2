"""The biased-dimension adversaries: a gradient that pushes one coordinate in every insertion."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import Field

from dpaudit.adversaries.base import OVERSIZE, Adversary, Setup, Strategy
from dpaudit.core.errors import AuditError
from dpaudit.core.training import Clipping, Records
from dpaudit.mechanisms.zeroth_order import ZerothOrder

if TYPE_CHECKING:
    from torch import Tensor


def _bias(setup: Setup, coordinate: int, why: str) -> Strategy:
    gradient = setup.start.new_zeros(len(setup.start))
    gradient[coordinate] = OVERSIZE * setup.mechanism.clip
    name = setup.problem.layout.describe(coordinate)
    return setup.pushing(
        gradient,
        f"The canary is a crafted gradient along {name}, {why}. The score is how far that "
        "parameter moved.",
    )


class RandomDimension(Adversary):
    """A crafted gradient along one coordinate, drawn at random."""

    name: str = "random-dimension"

    def prepare(self, setup: Setup) -> Strategy:
        return _bias(setup, int(setup.rng.integers(len(setup.start))), "drawn at random")


class SimulatedDimension(Adversary):
    """A crafted gradient along the coordinate that the data move least in a simulation."""

    name: str = "simulated-dimension"
    simulation: Literal["noisy", "noiseless"] = Field("noisy", description="noisy | noiseless")
    ranking: Literal["per-step", "final"] = Field(
        "per-step", description="per-step: summed squared updates | final: the distance moved"
    )
    simulations: int = Field(8, ge=1, le=10_000, description="how many noisy runs to average")

    def prepare(self, setup: Setup) -> Strategy:
        if isinstance(setup.mechanism, ZerothOrder):
            raise AuditError(
                f"adversary.name: {setup.mechanism.name} has no gradients. Use 'steep-linear'."
            )
        noiseless = self.simulation == "noiseless"
        movement = setup.start.new_zeros(len(setup.start))
        left = 1 if noiseless else self.simulations
        while left:
            runs = min(left, max(1, 2**18 // len(setup.start)))
            tally = _Tally(
                setup.problem.shared, movement.new_zeros(runs, len(movement)), self.ranking
            )
            for _ in setup.shadows(runs, tally, noiseless):
                movement += (tally.total if self.ranking == "per-step" else tally.total**2).sum(0)
            left -= runs
        why = f"which the data moved least in a {self.simulation} simulation"
        return _bias(setup, int(movement.nan_to_num(np.inf).argmin()), why)


@dataclass
class _Tally:
    """The shared records of a simulation, noting the clipped sums that they contribute.

    The simulation's own noise moves every coordinate alike, so it is left out of the ranking.
    """

    records: Records
    total: Tensor
    ranking: str

    def __len__(self) -> int:
        return len(self.records)

    def losses(self, parameters: Tensor, rows: np.ndarray) -> Tensor:
        return self.records.losses(parameters, rows)

    def add_gradients(
        self, parameters: Tensor, rows: np.ndarray, clipping: Clipping, total: Tensor
    ) -> None:
        update = total.new_zeros(total.shape)
        self.records.add_gradients(parameters, rows, clipping, update)
        self.total += update**2 if self.ranking == "per-step" else update
        total += update
