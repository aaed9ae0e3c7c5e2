"""DP-SGD: clip each record's gradient, add Gaussian noise to the sum, and descend."""

import math
from collections.abc import Iterator
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from dpaudit.core.events import Descent, DpSgdEvent, Event
from dpaudit.core.mixtures import Mixture
from dpaudit.core.training import Block, Clipping, Release, TaskInfo
from dpaudit.engine import gaussian_noise
from dpaudit.mechanisms.base import HIDDEN_STATE
from dpaudit.mechanisms.bins import BinsMechanism
from dpaudit.mechanisms.clipping import RULES
from dpaudit.mechanisms.optimizer import OPTIMIZERS, Sgd, project
from dpaudit.mechanisms.sampling import members


class DpSgd(Sgd, BinsMechanism):
    """Differentially private stochastic gradient descent, with independent or correlated noise."""

    threat_models: ClassVar = ("final-model", "transcript")

    name: str = "dp-sgd"
    radius: float | None = Field(None, gt=0, description="project onto the ball of this radius")
    optimizer: Literal["sgd", "adam"] | None = Field(
        None, description="sgd, by default | adam, whose learning_rate is 0.01 by default"
    )
    clipping: Literal["flat", "per-layer", "normalised"] | None = Field(
        None, description="flat, by default | per-layer | normalised"
    )

    @model_validator(mode="after")
    def _fits_the_optimizer(self) -> Self:
        if self.optimizer == "adam" and self.momentum:
            raise ValueError("momentum: Adam has its own. Remove this key.")
        if self.optimizer == "adam" and "learning_rate" not in self.model_fields_set:
            vars(self)["learning_rate"] = 0.01
        return self

    def clipping_for(self, tensors: tuple[int, ...]) -> Clipping:
        return RULES[self.clipping or "flat"](self.clip, tensors)

    def event(self, task: TaskInfo) -> Event:
        sums, radius = super().event(task), self.radius or math.inf
        descent = Descent(
            learning_rate=self.learning_rate,
            schedule=self.schedule,
            momentum=self.momentum,
            weight_decay=self.weight_decay,
            optimizer=self.optimizer or "sgd",
            clipping=self.clipping or "flat",
            radius=radius,
            clip=self.clip,
            records=task.records,
            batch_size=self.divisor(task.records),
            full_batch=self.sampler.is_full_batch(task),
            hidden=task.threat_model == "final-model",
            curvature=task.curvature(radius) if self.radius or task.identical else None,
        )
        return DpSgdEvent(sums, descent)

    @property
    def rests_on_the_losses(self) -> bool:
        return self.radius is not None

    def train(self, block: Block) -> Iterator[Release]:
        parameters = project(block.start.repeat(block.runs, 1), self.radius)
        transcript = []
        descend = OPTIMIZERS[self.optimizer or "sgd"](self, parameters, self.steps)
        clipping = self.clipping_for(block.tensors)
        divisor = self.divisor(len(block.shared))
        correlate = self.step_noise.noise_filter()
        deviation = self.noise_multiplier * self.clip
        for step, batch in zip(range(block.stops[-1]), self.batches(block), strict=False):
            total = correlate(
                gaussian_noise.normal(block.private, parameters.shape, parameters, deviation)
            )
            for part in members(block, batch, step):
                part.add_gradients(parameters, clipping, total)
            if block.threat_model == "transcript":
                transcript.append(total.clone())
            descend(step, total, divisor)
            project(parameters, self.radius)
            if step + 1 in block.stops:
                yield Release(parameters.clone(), step + 1, transcript=tuple(transcript) or None)

    def footprint(self, task: TaskInfo, width: int) -> int:
        kept = self.step_noise.buffers + (3 if self.optimizer == "adam" else 0)
        if task.threat_model == "transcript":
            kept += self.steps
        return super().footprint(task, width) + kept * task.dimension

    def on_linear_loss(self, task: TaskInfo) -> Mixture | None:
        """The final model's pair of laws when it is a weighted sum of the steps' noisy sums."""
        if (
            not 1e-2 < self.noise_multiplier < 1e100
            or self.adjacency != "add-remove"
            or self.radius
            or self.optimizer == "adam"
        ):
            return None
        return self.sampler.on_linear_loss(self.step_noise, self.steps, task, optimizer=self)

    def assumptions(self, task: TaskInfo) -> list[str]:
        hidden_state = [HIDDEN_STATE] if self.radius else []
        return [*super().assumptions(task), *hidden_state]
