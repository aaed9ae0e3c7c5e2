"""What all mechanisms that train on losses alone have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from dpaudit.core.training import Block, Release, TaskInfo, ThreatModel
from dpaudit.mechanisms.base import Mechanism
from dpaudit.mechanisms.oracle import Oracle


class ZerothOrder(Mechanism):
    """A mechanism that estimates gradients from losses along random directions."""

    # A canary with a gradient of one clip norm would reach only 1/sqrt(P) of the bound.
    defaults: ClassVar[dict[str, Any]] = {"adversary.name": "steep-linear"}
    threat_models: ClassVar[tuple[ThreatModel, ...]] = ("final-model", "known-directions")

    directions: int = Field(1, ge=1, le=10**6, description="random directions in each step")
    smoothing: float = Field(1e-3, gt=0, description="the radius of the two-point differences")

    @abstractmethod
    def noise_variances(self, dimension: int) -> tuple[float, float]:
        """One step's noise, up to a common factor: (along each direction, on each coordinate)."""

    @abstractmethod
    def gains(self, steps: int, records: int) -> np.ndarray:
        """[steps]: how far back along its direction a unit of each step's noisy sum has moved the
        model after `steps` steps, before any projection."""

    @abstractmethod
    def run(self, block: Block, oracle: Oracle) -> Iterator[Release]:
        """Train, with every draw and every private answer from `oracle`."""

    def isotropic_deviation(self, dimension: int) -> float:
        """That of the secret noise that one step adds to each parameter."""
        return 0.0

    def shortfall(self, dimension: int) -> str | None:
        """Why its noisy sums cannot be recovered from the final model and the directions."""
        if (count := self.steps * self.directions) <= dimension:
            return None
        return (
            f"Its {count:,} directions outnumber the {dimension:,} parameters, so the final model "
            "does not determine the path. A larger model, or fewer steps, would."
        )

    def train(self, block: Block) -> Iterator[Release]:
        return self.run(block, Oracle(block))

    def footprint(self, task: TaskInfo, width: int) -> int:
        kept = self.steps if task.threat_model == "known-directions" else 0
        evaluations = 2 * (width * self.batch_rows(task) + task.dimension)
        return self.directions * (evaluations + (2 + 3 * kept) * task.dimension)
