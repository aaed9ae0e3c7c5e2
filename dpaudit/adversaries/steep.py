"""Crafted losses for zeroth-order training: so steep that every slope is clipped."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import Field

from dpaudit.adversaries.base import Adversary, Setup, Strategy
from dpaudit.core import memory
from dpaudit.core.errors import AuditError
from dpaudit.core.training import Attack, Canary, Clipping, Copies, Records
from dpaudit.engine import gaussian_noise
from dpaudit.mechanisms.noisy_zogd import NoisyZogd
from dpaudit.mechanisms.pazo import Pazo
from dpaudit.mechanisms.zeroth_order import ZerothOrder

if TYPE_CHECKING:
    from torch import Tensor

_MOST_PARAMETERS = 256  # The exact attack multiplies square matrices of this size in every step.


class SteepLinear(Adversary):
    """A steep linear loss. With secret directions it reaches about 0.8 of the composition mu."""

    starter: ClassVar = {"mechanism.name": "dpzero", "task.model": "linear"}

    name: str = "steep-linear"
    slope: float | None = Field(
        None, gt=0, le=1e12, description="in clip norms; by default 1000 sqrt(parameters)"
    )
    canaries: int | None = Field(
        None, ge=1, description="in each model, each on its own coordinate and coin"
    )

    def prepare(self, setup: Setup) -> Strategy:
        from dpaudit.attacks.displacement import Displacement

        if (self.canaries or 1) > 1:
            return self._several(setup, self.canaries or 1)
        canary, direction, words = self._canary(setup)
        attack = Displacement(setup.start, direction)
        return Strategy(canary, attack, f"{words} The score is the displacement along it.")

    def default_slope(self, setup: Setup) -> float:
        """The slope in clip norms, if the recipe gives none."""
        return 1000 * math.sqrt(len(setup.start))

    def _several(self, setup: Setup, count: int) -> Strategy:
        from dpaudit.attacks.displacement import Coordinates
        from dpaudit.canaries.gradient import crafted

        start, mechanism = setup.start, setup.mechanism
        if count > (most := min(len(start), len(setup.problem.shared) - 1)):
            raise AuditError(f"adversary.canaries: this task has room for only {most:,}.")
        memory.require(24 * count * len(start), "adversary.canaries", "their gradients")
        coordinates, slope = _flattest(setup)[:count], self.slope or self.default_slope(setup)
        slopes = start.new_zeros(count, len(start))
        slopes[range(count), coordinates] = slope * mechanism.clip
        return Strategy(
            Canary(crafted(slopes, mechanism.adjacency, start)),
            Coordinates(coordinates[None], dict.fromkeys(setup.stops, start[coordinates][None])),
            f"Each model has {count} canaries: linear losses along the flattest parameters, with a "
            f"slope of {slope:.4g} clip norms. Each has its own fair coin, and the bounds allow "
            "any dependence within a model.",
            canaries=count,
            is_linear=True,
        )

    def _canary(self, setup: Setup) -> tuple[Canary, Tensor, str]:
        from dpaudit.canaries.gradient import crafted

        if (self.canaries or 1) > 1:
            raise AuditError(f"adversary.canaries: {self.name!r} has one. Use 'steep-linear'.")
        start = setup.start
        mechanism = setup.mechanism
        public = setup.problem.public
        if isinstance(mechanism, Pazo) and mechanism.variant not in ("mix", "fisher") and public:
            # These variants can only move within the span of the public gradients.
            direction = gradient_sums(
                public, start[None], max(1, len(public) // mechanism.public_gradients)
            )[0]
            direction = direction / direction.norm()
            name = "the first public gradient"
        else:
            flattest = int(_flattest(setup)[0])
            direction = start.new_zeros(len(start))
            name = setup.problem.layout.describe(flattest)
            direction[flattest] = 1
        slope = self.slope or self.default_slope(setup)
        records = crafted(slope * mechanism.clip * direction[None], mechanism.adjacency, start)
        words = f"The canary is a linear loss along {name}, with a slope of {slope:.4g} clip norms."
        return Canary(records), direction, words


def _flattest(setup: Setup) -> np.ndarray:
    """The coordinates in order. All get one size of jitter, so only their curvature counts."""
    jitter = gaussian_noise.normal(setup.rng, (8, len(setup.start)), setup.start).sign() * 0.1
    sizes = gradient_sums(setup.problem.shared, setup.start + jitter, 512).square().sum(0)
    return np.argsort(sizes.numpy(), kind="stable")


def gradient_sums(records: Records, points: Tensor, most: int) -> Tensor:
    """At each point, the sum of the unclipped gradients of the first `most` records."""
    total = points.new_zeros(points.shape)
    records.add_gradients(points, np.arange(min(len(records), most)), Clipping(), total)
    return total


class KnownDirections(SteepLinear):
    """The steep canary, for an observer who is also told the directions after training."""

    starter: ClassVar = {
        "task.data": "flat",
        "task.dimension": 64,
        "mechanism.name": "noisy-zogd",
        "mechanism.steps": 16,
        "mechanism.directions": 4,
        "mechanism.directional_share": 1.0,
    }

    threat_model: ClassVar = "known-directions"

    name: str = "known-directions"

    def prepare(self, setup: Setup) -> Strategy:
        from dpaudit.attacks.least_squares import LeastSquares

        assert isinstance(setup.mechanism, ZerothOrder)  # No other offers this threat model.
        if isinstance(setup.mechanism, Pazo):
            raise AuditError("adversary.name: PAZO's directions depend on its path. Use 'replay'.")
        canary, direction, words = self._canary(setup)
        variances = setup.mechanism.noise_variances(len(direction))
        if exact := _on_a_quadratic(setup, direction):
            return Strategy(canary, exact, f"{words} The score is the exact likelihood ratio.")
        attack = LeastSquares(setup.start, direction, setup.schedule, *variances)
        return Strategy(canary, attack, f"{words} The score is the least-squares fit of its push.")


def _on_a_quadratic(setup: Setup, direction: Tensor) -> Attack | None:
    """The exact attack, if this is Noisy-ZOGD with noise on the quadratic task, and a small one."""
    from dpaudit.attacks.quadratic import QuadraticRatio
    from dpaudit.tasks.quadratic import Quadratics

    mechanism, shared, size = setup.mechanism, setup.problem.shared, len(direction)
    if not (isinstance(shared, Copies) and isinstance(loss := shared.record, Quadratics)):
        return None
    is_simple = loss.curvatures.any() and size <= _MOST_PARAMETERS and not setup.start.any()
    if not (isinstance(mechanism, NoisyZogd) and mechanism.noise_std and is_simple):
        return None
    rate, records = mechanism.learning_rate / mechanism.directions, len(shared)
    scale = (mechanism.learning_rate * mechanism.noise_std) ** 2
    along, across = (scale * share for share in mechanism.noise_variances(size))
    contraction = rate * loss.curvatures * (records - 1) / records
    is_replaced = mechanism.adjacency == "replace-one"
    push = rate * mechanism.clip / records
    return QuadraticRatio(direction, contraction, push, along, across, is_replaced)
