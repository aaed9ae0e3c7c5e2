"""DPZero: descent along Gaussian directions, with noise on the scalar slopes only."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from dpaudit.core.training import Block, Release
from dpaudit.engine import gaussian_noise
from dpaudit.mechanisms import queries, sampling
from dpaudit.mechanisms.batches import BatchMechanism
from dpaudit.mechanisms.optimizer import Sgd
from dpaudit.mechanisms.zeroth_order import DirectionLog, ZerothOrder

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Step:
    """One step's state, as a rule for estimating the gradient sees it."""

    block: Block
    parameters: Tensor
    parts: list[sampling.Part]
    divisor: float
    learning_rate: float
    log: DirectionLog

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        """[R, *shape]: Gaussian noise from the block's own stream."""
        return gaussian_noise.normal(
            self.block.private, (self.block.runs, *shape), self.parameters, scale
        )


class DpZero(Sgd, ZerothOrder, BatchMechanism):
    """DPZero, in which each step is one Gaussian mechanism, split evenly among its queries."""

    starter: ClassVar[dict[str, Any]] = {"task.model": "linear"}

    name: str = "dpzero"
    learning_rate: float = Field(0.05, gt=0, description="the step size at the start")

    def noise_variances(self, dimension: int) -> tuple[float, float]:
        return 1.0, 0.0

    def train(self, block: Block) -> Iterator[Release]:
        parameters = block.start.repeat(block.runs, 1)
        log = DirectionLog(block)
        descend = self.descent(parameters, self.steps)
        divisor = self.divisor(len(block.shared))
        for index, batch in zip(range(block.stops[-1]), self.batches(block), strict=False):
            if index == 0 or index + 1 in block.stops:
                entry = self.entry_size(len(block.start))
                queries.check_smoothing(self.smoothing, entry, parameters, self.clip)
            parts = list(sampling.members(block, batch, index))
            step = Step(block, parameters, parts, divisor, self.rate_at(index, self.steps), log)
            descend(index, self.estimate(step), 1.0)
            if index + 1 in block.stops:
                yield log.release(parameters, index + 1)

    def entry_size(self, dimension: int) -> float:
        """The size of a typical coordinate of a direction."""
        return 1.0

    def estimate(self, step: Step) -> Tensor:
        """[R, P]: the private estimate of the gradient."""
        return self.along(step, step.normal(self.directions, len(step.block.start)))

    def along(self, step: Step, directions: Tensor) -> Tensor:
        """The mean of each of `directions` [R, K, P] times its private slope."""
        step.log.add(directions)
        sums = queries.slope_sums(
            step.parts, step.parameters, directions, self.smoothing, self.clip
        )
        slopes = self.privatised(step, sums, self.directions)
        return (slopes[:, None] @ directions)[:, 0] / self.directions

    def privatised(self, step: Step, sums: Tensor, asked: int) -> Tensor:
        """Noisy means from the clipped `sums` [R, K], in a step that makes `asked` queries."""
        deviation = math.sqrt(asked) * self.clip * self.noise_multiplier
        return (sums + step.normal(sums.shape[1], scale=deviation)) / step.divisor
