"""What all mechanisms that train on losses alone have in common."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from dpaudit.core.training import Block, Release, TaskInfo, ThreatModel
from dpaudit.mechanisms.base import Mechanism

if TYPE_CHECKING:
    from torch import Tensor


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

    def footprint(self, task: TaskInfo, width: int) -> int:
        kept = self.steps if task.threat_model == "known-directions" else 0
        evaluations = 2 * (width * self.batch_rows(task) + task.dimension)
        return self.directions * (evaluations + (2 + 3 * kept) * task.dimension)


class DirectionLog:
    """A log of each step's directions, if the threat model publishes them with the model."""

    def __init__(self, block: Block) -> None:
        self.kept: list[Tensor] | None = [] if block.threat_model == "known-directions" else None

    def add(self, directions: Tensor) -> Tensor:
        if self.kept is not None:
            self.kept.append(directions)
        return directions

    def release(self, parameters: Tensor, steps: int) -> Release:
        import torch

        return Release(parameters.clone(), steps, torch.stack(self.kept, 1) if self.kept else None)
