"""Noisy zeroth-order gradient descent (Chien, Chen and Li, arXiv 2506.00158)."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import Field

from dpaudit.core.errors import AuditError
from dpaudit.core.events import Adjacency, Event, ZerothOrderEvent
from dpaudit.core.training import Block, InsertionSchedule, Release, TaskInfo
from dpaudit.engine import gaussian_noise
from dpaudit.mechanisms import sampling
from dpaudit.mechanisms.base import HIDDEN_STATE
from dpaudit.mechanisms.optimizer import project
from dpaudit.mechanisms.oracle import Oracle, SlopeQuery
from dpaudit.mechanisms.zeroth_order import ZerothOrder

if TYPE_CHECKING:
    from torch import Tensor


class NoisyZogd(ZerothOrder):
    """Full-batch descent along K random unit directions, with hybrid noise and a projection.

    w <- Project[w - (eta/K) sum_k s_k u_k + (eta/sqrt K) sum_k a_k u_k + (eta/sqrt P) z], where
    s_k is the mean clipped slope along u_k, eta is `learning_rate`, a_k has the variance
    `directional_share` x `noise_std`^2, and each entry of z has the rest of that variance.
    """

    noise_key: ClassVar = "noise_std"
    starter: ClassVar = {"task.data": "quadratic", "mechanism.radius": 1.0}

    name: str = "noisy-zogd"
    steps: int = Field(100, ge=1, le=10**8, description="training steps")
    clip: float = Field(1.0, gt=0, description="the bound on one record's slope")
    adjacency: Adjacency = Field("replace-one", description="replace-one | add-remove (zero-out)")
    directions: int = Field(10, ge=1, le=10**6, description="random directions in each step")
    orthonormal: bool = Field(True, description="false draws the directions independently")
    noise_std: float = Field(0.01, ge=0, description="the noise's deviation, on the mean's scale")
    directional_share: float = Field(
        0.5, ge=0, le=1, description="of the noise's variance; the rest is isotropic"
    )
    learning_rate: float = Field(10.0, gt=0, description="the step size")
    radius: float | None = Field(None, gt=0, description="project onto the ball of this radius")

    def event(self, task: TaskInfo) -> Event:
        if self.directions > task.dimension:
            raise AuditError(
                f"mechanism.directions: {self.directions} is more than the model's "
                f"{task.dimension} parameters."
            )
        if task.schedule != InsertionSchedule():
            raise AuditError("adversary.period: noisy-zogd uses every record in every step.")
        radius = self.radius or math.inf
        # The canaries take the places of so many records.
        known = task.curvature(radius + self.smoothing, task.canaries) if self.radius else None
        return ZerothOrderEvent(
            noise_std=self.noise_std,
            steps=self.steps,
            records=task.records,
            dimension=task.dimension,
            directions=self.directions,
            orthonormal=self.orthonormal,
            directional_share=self.directional_share,
            learning_rate=self.learning_rate,
            radius=radius,
            smoothing=self.smoothing,
            clip=self.clip,
            adjacency=self.adjacency,
            curvature=known,
        )

    def noise_variances(self, dimension: int) -> tuple[float, float]:
        return self.directional_share / self.directions, (1 - self.directional_share) / dimension

    def gains(self, steps: int, records: int) -> np.ndarray:
        return np.full(steps, self.learning_rate / (records * self.directions))

    def run(self, block: Block, oracle: Oracle) -> Iterator[Release]:
        parameters = project(block.start.repeat(block.runs, 1), self.radius)
        dimension, divisor = len(block.start), len(block.shared) * self.directions
        along, across = (self.noise_std * math.sqrt(v) for v in self.noise_variances(dimension))
        batch = sampling.full(block)

        def noise(size: int, deviation: float) -> Tensor:
            return gaussian_noise.normal(block.private, (block.runs, size), parameters, deviation)

        for step in range(block.stops[-1]):
            if step == 0 or step + 1 in block.stops:
                oracle.check_smoothing(self.smoothing, dimension**-0.5, parameters, self.clip)
            directions = oracle.draw(lambda: self._draw(block.private, parameters))
            query = SlopeQuery(
                list(sampling.members(block, batch, step)),
                parameters,
                directions,
                self.smoothing,
                self.clip,
                deviation=along * divisor,
                unit=-1 / divisor,
            )
            moves = oracle.slopes(
                query, lambda sums: noise(self.directions, along) - sums / divisor
            )
            update = oracle.isotropic(lambda: noise(dimension, across), self.learning_rate)
            update += (moves[:, None] @ directions)[:, 0]
            oracle.project(parameters.add_(update, alpha=self.learning_rate), self.radius)
            if step + 1 in block.stops:
                yield oracle.release(parameters, step + 1)

    def shortfall(self, dimension: int) -> str | None:
        if self.directional_share == 1:
            return super().shortfall(dimension)
        return (
            "Its isotropic noise is secret and blurs the path, so the final model may really leak "
            "less than composition allows. With directional_share = 1 a replay is exact."
        )

    def isotropic_deviation(self, dimension: int) -> float:
        return self.learning_rate * self.noise_std * math.sqrt(self.noise_variances(dimension)[1])

    def _draw(self, rng: np.random.Generator, parameters: Tensor) -> Tensor:
        """[R, K, P]: each run's own uniformly random unit directions."""
        from dpaudit.engine.directions import orthonormal

        runs, dimension = parameters.shape
        drawn = gaussian_noise.normal(rng, (runs, self.directions, dimension), parameters)
        if not self.orthonormal or self.directions == 1:
            return drawn.div_(drawn.norm(dim=2, keepdim=True))
        return orthonormal(drawn)

    @property
    def rests_on_the_losses(self) -> bool:
        return True

    def assumptions(self, task: TaskInfo) -> list[str]:
        return [
            f"Every step uses all {task.records} records, of which the canary is one. Each run "
            "draws its own directions, after the canary is fixed.",
            HIDDEN_STATE,
        ]
