"""The biased-dimension adversaries: a gradient that pushes one coordinate in every insertion."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import Field

from dpaudit.adversaries.base import Adversary, Setup, Strategy
from dpaudit.core import memory
from dpaudit.core.errors import AuditError
from dpaudit.core.training import Canary, Clipping, Copies, Records
from dpaudit.mechanisms.zeroth_order import ZerothOrder

if TYPE_CHECKING:
    from torch import Tensor


def names(setup: Setup, coordinates: np.ndarray) -> str:
    """The parameters that one canary pushes, in words."""
    first = setup.problem.layout.describe(int(coordinates[0, 0]))
    return first if len(coordinates) == 1 else f"{first} and one entry of every other tensor"


class _BiasedDimension(Adversary):
    canaries: int = Field(1, ge=1, description="in each model, each on its own coordinate and coin")

    def coordinates(self, setup: Setup, order: np.ndarray) -> np.ndarray:
        """[tensors, canaries]: the first of `order`, in each tensor that is clipped alone.

        Under per-layer clipping a canary has its whole norm only if it pushes in every tensor.
        """
        sizes = setup.mechanism.clipping_for(setup.problem.layout.sizes).tensors
        owners = np.searchsorted(np.cumsum(sizes), order, "right")
        found = [order[owners == owner][: self.canaries] for owner in np.unique(owners)]
        if not (whole := [some for some in found if len(some) == self.canaries]):
            raise AuditError(
                f"adversary.canaries: the largest tensor has only {max(sizes)} parameters."
            )
        return np.array(whole)

    def bias(self, setup: Setup, order: np.ndarray, why: str) -> Strategy:
        """The strategy that pushes the first coordinates of `order`. `why` says why those."""
        from dpaudit.attacks.displacement import Coordinates
        from dpaudit.canaries.gradient import crafted

        start = setup.start
        count = self.canaries
        if count > len(start):
            raise AuditError(f"adversary.canaries: the model has only {len(start)} parameters.")
        if count > 1 and isinstance(setup.mechanism, ZerothOrder):
            raise AuditError("adversary.canaries: in zeroth-order training, use 'steep-linear'.")
        memory.require(24 * count * len(start), "adversary.canaries", "their gradients")
        coordinates = self.coordinates(setup, order)
        gradients = start.new_zeros(count, len(start))
        gradients[range(count), coordinates] = setup.oversize
        if count == 1:
            words = f"The canary is a crafted gradient along {names(setup, coordinates)}, {why}."
            moved = "that parameter" if len(coordinates) == 1 else "those parameters"
            return setup.pushing(gradients[0], f"{words} The score is how far {moved} moved.")
        shadow = {r.steps: r.parameters[0, coordinates] for r in setup.shadows(1, noiseless=True)}
        return Strategy(
            Canary(crafted(gradients, setup.mechanism.adjacency)),
            Coordinates(coordinates, shadow),
            f"Each model has {count} canaries: crafted gradients along separate parameters, {why}. "
            "Each has its own fair coin, and the bounds allow any dependence within a model.",
            canaries=count,
        )


class RandomDimension(_BiasedDimension):
    """A crafted gradient along one coordinate, drawn at random."""

    name: str = "random-dimension"

    def prepare(self, setup: Setup) -> Strategy:
        return self.bias(setup, setup.rng.permutation(len(setup.start)), "drawn at random")


class SimulatedDimension(_BiasedDimension):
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
            shared = setup.problem.shared
            totals = movement.new_zeros(runs, len(movement))
            tally = _Tally(shared, totals, self.ranking)
            counted = Copies(tally, len(shared)) if isinstance(shared, Copies) else tally
            for _ in setup.shadows(runs, counted, noiseless):
                pass
            movement += (tally.total if self.ranking == "per-step" else tally.total**2).sum(0)
            left -= runs
        why = f"which the data moved least in a {self.simulation} simulation"
        return self.bias(setup, np.argsort(movement.numpy(), kind="stable"), why)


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
