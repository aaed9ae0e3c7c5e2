"""Distributed training with error feedback: DP-alpha-NormEC and Clip21.

Each client keeps a memory of its gradient, and sends a bounded step from that memory towards the
present gradient, with noise. The unit of privacy is one client's whole data set.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from dpaudit.core.errors import AuditError
from dpaudit.core.events import Event, FederatedEvent
from dpaudit.core.training import (
    Block,
    Clipping,
    Copies,
    InsertionSchedule,
    Records,
    Release,
    TaskInfo,
)
from dpaudit.engine import gaussian_noise
from dpaudit.mechanisms.base import Mechanism

if TYPE_CHECKING:
    from torch import Tensor


class ErrorFeedback(Mechanism):
    """Federated training with error feedback, in which the canary is the last of the clients.

    The others share the task's records.
    """

    defaults: ClassVar[dict[str, Any]] = {"adversary.name": "crafted-client"}
    starter: ClassVar[dict[str, Any]] = {"task.model": "linear"}
    allows_groups: ClassVar[bool] = False

    steps: int = Field(50, ge=1, le=10**8, description="rounds, each with every client")
    clients: int = Field(10, ge=2, le=10**6, description="the audited one included")
    heterogeneity: float = Field(
        0.5, ge=0, le=1, description="the share of records dealt to clients in order of label"
    )
    noise_multiplier: float = Field(
        2.0, ge=0, description="the deviation of each client's noise, over its message's bound"
    )
    learning_rate: float = Field(0.1, gt=0, description="the server's step size")
    memory_start: Literal["zero", "gradient"] = Field(
        "zero", description="zero | gradient, which leaks: the first gradients, with no noise"
    )
    noise_in_memory: bool = Field(
        False, description="clients remember their noise, which leaves only the local bound"
    )

    @abstractmethod
    def message_factors(self, norms: Tensor) -> Tensor:
        """What a gradient's distance from its memory is multiplied by, to be at most `clip`."""

    @property
    def memory_rate(self) -> float:
        """The step size of the clients' and the server's memories."""
        return 1.0

    def direction(self, estimate: Tensor) -> Tensor:
        """What the server descends along, from its memory [R, P]."""
        return estimate

    def event(self, task: TaskInfo) -> Event:
        if task.schedule != InsertionSchedule():
            raise AuditError(f"adversary.period: under {self.name} every client joins every round.")
        if task.records < self.clients - 1 and not task.identical:
            raise AuditError(f"mechanism.clients: {task.records} records cannot fill that many.")
        return FederatedEvent(
            self.noise_multiplier,
            self.steps,
            self.clients,
            self.adjacency,
            self.noise_in_memory,
            self.memory_start == "gradient",
        )

    def train(self, block: Block) -> Iterator[Release]:
        parameters = block.start.repeat(block.runs, 1)
        honest = self.clients - 1
        shards = self.shards(block)
        # Each version of the canary has its own memory, and a run hears only the one that it has.
        weights = parameters.new_ones(honest + block.weights.shape[2], block.runs, 1)
        weights[honest:, :, 0] = parameters.new_tensor(block.weights[:, 0].T)
        memories = parameters.new_zeros(len(weights), *parameters.shape)
        gradients = memories.clone()
        estimate = memories[0].clone()
        deviation = self.noise_multiplier * self.clip
        for step in range(block.stops[-1]):
            gradients.zero_()
            for client, rows in enumerate(shards):
                _add_mean(block.shared, rows, parameters, gradients[client])
            gradients[len(shards) : honest] = gradients[0]  # Copies make every client alike.
            for version, gradient in enumerate(gradients[honest:]):
                _add_mean(block.canary.at(step), np.array([version]), parameters, gradient)
            if step == 0 and self.memory_start == "gradient":
                memories.copy_(gradients)
                estimate += (weights * memories).sum(0) / self.clients
            messages = gradients.sub_(memories)
            messages *= self.message_factors(messages.norm(dim=2, keepdim=True))
            memories.add_(messages, alpha=self.memory_rate)
            total = messages.mul_(weights).sum(0)
            if self.noise_in_memory:
                shape = (self.clients, *parameters.shape)
                noise = gaussian_noise.normal(block.private, shape, parameters, deviation)
                memories[:honest].add_(noise[:honest], alpha=self.memory_rate)
                memories[honest:].add_(noise[honest], alpha=self.memory_rate)
                total += noise.sum(0)
            else:  # Only the sum of the clients' noises is ever used, so it is drawn as one.
                scale = deviation * math.sqrt(self.clients)
                total += gaussian_noise.normal(block.private, parameters.shape, parameters, scale)
            estimate.add_(total, alpha=self.memory_rate / self.clients)
            parameters.sub_(self.direction(estimate), alpha=self.learning_rate)
            if step + 1 in block.stops:
                yield Release(parameters.clone(), step + 1)

    def shards(self, block: Block) -> list[np.ndarray]:
        """The rows of each honest client, or of the first if they are all alike."""
        if isinstance(block.shared, Copies):
            return [np.zeros(1, int)]
        order = block.public.permutation(len(block.shared))
        by_label, at_random = np.split(order, [round(self.heterogeneity * len(order))])
        if block.labels is not None:
            by_label = by_label[np.argsort(block.labels[by_label], kind="stable")]
        # The longer pieces of the two deals go to opposite ends, so that no client is left empty.
        first, second = (np.array_split(rows, self.clients - 1) for rows in (by_label, at_random))
        return [np.concatenate(pair) for pair in zip(first, second[::-1], strict=True)]

    def summed(self, task: TaskInfo) -> float:
        return self.clients

    def batch_rows(self, task: TaskInfo) -> int:
        return math.ceil(super().batch_rows(task) / (self.clients - 1))

    def footprint(self, task: TaskInfo, width: int) -> int:
        return super().footprint(task, width) + 3 * self.clients * task.dimension

    def assumptions(self, task: TaskInfo) -> list[str]:
        return [
            f"The canary is the whole data set of one of {self.clients} clients, and epsilon is "
            "that client's. The aggregate bound holds for an observer of the models, if every "
            "client adds its noise. The local bound holds for an observer of each message."
        ]


def _add_mean(records: Records, rows: np.ndarray, parameters: Tensor, zeros: Tensor) -> None:
    records.add_gradients(parameters, rows, Clipping(), zeros)
    zeros /= len(rows)


class NormEc(ErrorFeedback):
    """Smoothed normalisation: a client sends r / (alpha + |r|), where r is gradient - memory."""

    name: str = "normec"
    clip: float = Field(1.0, ge=1, le=1, description="always 1, which normalising ensures")
    alpha: float = Field(0.01, ge=0, description="smooths the normalisation")
    beta: float = Field(0.1, gt=0, description="the step size of the memories")
    server_normalization: bool = Field(True, description="the server steps a unit length")

    def message_factors(self, norms: Tensor) -> Tensor:
        return (self.alpha + norms).clamp_(min=1e-18).reciprocal_()

    @property
    def memory_rate(self) -> float:
        return self.beta

    def direction(self, estimate: Tensor) -> Tensor:
        if not self.server_normalization:
            return estimate
        return estimate / estimate.norm(dim=1, keepdim=True).clamp_(min=1e-18)


class Clip21(ErrorFeedback):
    """Clip21: a client sends gradient - memory, clipped."""

    name: str = "clip21"
    clip: float = Field(0.1, gt=0, description="the bound on one client's message")

    def message_factors(self, norms: Tensor) -> Tensor:
        return (self.clip / norms).clamp_(max=1)
