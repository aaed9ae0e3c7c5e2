"""DPZero: descent along Gaussian directions, with noise on the scalar slopes only."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from pydantic import Field

from dpaudit.core.training import Block, Release
from dpaudit.engine import gaussian_noise
from dpaudit.mechanisms import sampling
from dpaudit.mechanisms.batches import BatchMechanism
from dpaudit.mechanisms.optimizer import Sgd
from dpaudit.mechanisms.oracle import Oracle, SlopeQuery
from dpaudit.mechanisms.zeroth_order import ZerothOrder

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class EstimatorInputs:
    """One step's state, as a rule for estimating the gradient sees it."""

    block: Block
    parameters: Tensor
    parts: list[sampling.Part]
    divisor: float
    learning_rate: float
    oracle: Oracle

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        """[R, *shape]: Gaussian noise from the block's own stream."""
        return gaussian_noise.normal(
            self.block.private, (self.block.runs, *shape), self.parameters, scale
        )

    def privatised(self, sums: Tensor, deviation: float) -> Tensor:
        """Noisy means from the clipped `sums` [R, K]."""
        return (sums + self.normal(sums.shape[1], scale=deviation)) / self.divisor

    def draw(self, *shape: int, scale: float = 1.0) -> Tensor:
        """[R, *shape]: the Gaussian numbers that this step's directions are made from."""
        return self.oracle.draw(lambda: self.normal(*shape, scale=scale))


class DpZero(Sgd, ZerothOrder, BatchMechanism):
    """DPZero, in which each step is one Gaussian mechanism, split evenly among its queries."""

    starter: ClassVar[dict[str, Any]] = {"task.model": "linear"}

    name: str = "dpzero"
    learning_rate: float = Field(0.05, gt=0, description="the step size at the start")

    def noise_variances(self, dimension: int) -> tuple[float, float]:
        return 1.0, 0.0

    def gains(self, steps: int, records: int) -> np.ndarray:
        return self.influence(steps, self.steps) / (self.directions * self.divisor(records))

    def run(self, block: Block, oracle: Oracle) -> Iterator[Release]:
        parameters = block.start.repeat(block.runs, 1)
        descend = self.descent(parameters, self.steps)
        divisor = self.divisor(len(block.shared))
        for index, batch in zip(range(block.stops[-1]), self.batches(block), strict=False):
            if index == 0 or index + 1 in block.stops:
                entry = self.entry_size(len(block.start))
                oracle.check_smoothing(self.smoothing, entry, parameters, self.clip)
            parts = list(sampling.members(block, batch, index))
            step = EstimatorInputs(
                block, parameters, parts, divisor, self.rate_at(index, self.steps), oracle
            )
            descend(index, self.estimate(step), 1.0)
            if index + 1 in block.stops:
                yield oracle.release(parameters, index + 1)

    def entry_size(self, dimension: int) -> float:
        """The size of a typical coordinate of a direction."""
        return 1.0

    def estimate(self, step: EstimatorInputs) -> Tensor:
        """[R, P]: the private estimate of the gradient."""
        return self.along(step, step.draw(self.directions, len(step.block.start)))

    def along(self, step: EstimatorInputs, directions: Tensor) -> Tensor:
        """The mean of each of `directions` [R, K, P] times its private slope."""
        deviation = self.deviation(self.directions)
        query = SlopeQuery(
            step.parts,
            step.parameters,
            directions,
            self.smoothing,
            self.clip,
            deviation,
            unit=1 / step.divisor,
        )
        slopes = step.oracle.slopes(query, lambda sums: step.privatised(sums, deviation))
        return (slopes[:, None] @ directions)[:, 0] / self.directions

    def deviation(self, asked: int) -> float:
        """That of the noise on each sum, in a step that makes `asked` queries."""
        return math.sqrt(asked) * self.clip * self.noise_multiplier
