"""The source of all that is random or private in a zeroth-order step.

Training asks the plain `Oracle`. An attack that replays a run puts its own in that place, so it
follows the mechanism's own code.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dpaudit.core.training import Block, Release
from dpaudit.mechanisms import queries
from dpaudit.mechanisms.optimizer import project
from dpaudit.mechanisms.sampling import Part

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class SlopeQuery:
    """The question of how steep a batch's losses are along `directions` [R, K, P]."""

    parts: Sequence[Part]
    parameters: Tensor
    directions: Tensor
    smoothing: float
    clip: float
    deviation: float
    """That of the noise on each sum."""
    unit: float
    """The answer, over the noisy sum."""

    def sums(self, parts: Sequence[Part]) -> Tensor:
        """[R, K]: the clipped sums of `parts`, without noise."""
        return queries.slope_sums(
            parts, self.parameters, self.directions, self.smoothing, self.clip
        )


@dataclass(frozen=True)
class ChoiceQuery:
    """The question of which of `candidates` [R, k, P], or the best one perturbed, is best."""

    parts: Sequence[Part]
    parameters: Tensor
    candidates: Tensor
    learning_rate: float
    clip: float
    deviation: float
    """That of the noise on each sum."""

    def sums(self, parts: Sequence[Part], gradients: Tensor) -> Tensor:
        """[R, k]: the clipped losses of `parts` after a step along each of `gradients`."""
        points = self.parameters[:, None] - self.learning_rate * gradients
        return queries.loss_sums(parts, points, self.clip)


class Oracle:
    """The oracle of real training. It logs the draws, if the threat model publishes them."""

    def __init__(self, block: Block) -> None:
        self.kept: list[Tensor] | None = [] if block.threat_model == "known-directions" else None

    def draw(self, make: Callable[[], Tensor]) -> Tensor:
        """A step's random directions, or what they are made from."""
        drawn = make()
        if self.kept is not None:
            self.kept.append(drawn)
        return drawn

    def slopes(self, query: SlopeQuery, noised: Callable[[Tensor], Tensor]) -> Tensor:
        """[R, K]: the private answer, which `noised` makes from the sums."""
        return noised(query.sums(query.parts))

    def choice(self, query: ChoiceQuery, choose: Callable[[], Tensor]) -> Tensor:
        """[R, P]: the gradient that was chosen privately."""
        return choose()

    def isotropic(self, make: Callable[[], Tensor], step_size: float) -> Tensor:
        """[R, P]: a step's secret noise on every coordinate, before the `step_size`."""
        return make()

    def check_smoothing(self, smoothing: float, entry: float, at: Tensor, clip: float) -> None:
        queries.check_smoothing(smoothing, entry, at, clip)

    def project(self, parameters: Tensor, radius: float | None) -> None:
        project(parameters, radius)

    def release(self, parameters: Tensor, steps: int) -> Release:
        import torch

        return Release(parameters.clone(), steps, torch.stack(self.kept, 1) if self.kept else None)
