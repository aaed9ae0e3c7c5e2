"""Losses crafted for the records that both worlds share, so that training keeps a canary's trace.

Each is one record whose gradient depends on the current parameters and on nothing else. The
mechanism clips it like any other.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dpaudit.core.errors import AuditError
from dpaudit.core.training import Clipping


@dataclass(frozen=True)
class Landscape(ABC):
    """A crafted record, whose gradient is a function of the model's position.

    Positions count the clip norms summed so far: one canary's push moves a model by 1.
    """

    start: Tensor
    unit: float
    """How far one such push moves a parameter: the learning rate times the clip, over the batch."""
    clip: float

    @abstractmethod
    def pushes(self, positions: Tensor) -> Tensor:
        """[R, P]: the record's gradient at `positions` [R, P], in clip norms."""

    def positions(self, parameters: Tensor) -> Tensor:
        """[R, P]: how far each parameter has moved from the start, in pushes."""
        return (self.start - parameters) / self.unit

    def __len__(self) -> int:
        return 1

    def losses(self, parameters: Tensor, rows: np.ndarray) -> Tensor:
        raise AuditError("adversary.name: a crafted landscape has gradients, but no losses.")

    def add_gradients(
        self, parameters: Tensor, rows: np.ndarray, clipping: Clipping, total: Tensor
    ) -> None:
        gradient = self.clip * self.pushes(self.positions(parameters))
        squares = gradient.square().sum(1, keepdim=True).expand(-1, len(rows))
        total.addcmul_(clipping.factors(squares).sum(1, keepdim=True), gradient)


@dataclass(frozen=True)
class Ridge(Landscape):
    """The loss -slope |x - position| in the first coordinate, flat at the starting point.

    So the first step is left to the canary and the noise, and later ones drive the model away
    from the ridge, on whichever side it fell.
    """

    position: float
    slope: float

    def pushes(self, positions: Tensor) -> Tensor:
        pushes = torch.zeros_like(positions)
        x = positions[:, 0]
        pushes[:, 0] = self.slope * (x - self.position).sign() * (x != 0)
        return pushes


@dataclass(frozen=True)
class Recorder(Landscape):
    """A landscape that keeps the log-likelihood ratio of all past steps in the parameters.

    The first coordinate holds the last step's noisy sum. Each step reads it, clears it, and adds
    its evidence to registers in the next coordinates. These are written at a `gain` so large that
    later noise is negligible, and a large `batch` shares that push so that none of it is clipped.
    """

    batch: float
    gain: float
    variance: float
    """The noise's variance, in squared clip norms."""
    means: tuple[float, float]
    """The canary's push in the members' world, and in the non-members'."""

    @abstractmethod
    def read(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Where the first coordinate goes next [R], and the registers after this step [R, k]."""

    @abstractmethod
    def log_ratio(self, parameters: Tensor) -> Tensor:
        """[R]: the log-likelihood ratio of all the steps, the last included, plus a constant."""

    def pushes(self, positions: Tensor) -> Tensor:
        first, registers = self.read(positions)
        wanted = positions.clone()
        wanted[:, 0] = first
        wanted[:, 1 : 1 + registers.shape[1]] = self.gain * registers
        return (wanted - positions) / self.batch

    def evidence(self, sums: Tensor, shift: float = 0.0) -> Tensor:
        """[R, 2]: the log density of each world's mean plus `shift`, over that of the mean 0."""
        means = sums.new_tensor(self.means) + shift
        return (sums[:, None] * means - means**2 / 2) / self.variance


@dataclass(frozen=True)
class PoissonRecorder(Recorder):
    """The recorder for Poisson sampling. Steps are independent, so one register sums them."""

    rate: float

    def read(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        absent = positions.new_tensor(1 - self.rate).log()
        logs = torch.logaddexp(absent, math.log(self.rate) + self.evidence(positions[:, 0]))
        total = positions[:, 1] / self.gain + logs[:, 0] - logs[:, 1]
        return torch.zeros_like(total), total[:, None]

    def log_ratio(self, parameters: Tensor) -> Tensor:
        return self.read(self.positions(parameters))[1][:, 0]


@dataclass(frozen=True)
class ShuffleRecorder(Recorder):
    """The recorder for shuffling, in which the other records all push against the canary.

    A shuffled batch has a fixed size, so the one that holds the canary's slot lacks one of those
    pushes. That marks it in both worlds, and the canary's own push comes on top. The drift of the
    first coordinate counts the steps. The registers hold the finished epochs' log ratio, and each
    world's log-likelihood summed over this epoch's batches.
    """

    batches: int
    against: float = 0.995
    """Each record's push, which leaves room within the clip norm for writing the registers."""

    def read(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        drift = self.batch * self.against
        done = self._steps(positions)
        total = positions[:, 1] / self.gain
        worlds = positions[:, 2:4] / self.gain
        seen = self.evidence(positions[:, 0] + done * drift, self.against)
        opens = ((done - 1) % self.batches == 0)[:, None]
        worlds = torch.where(opens, seen, torch.logaddexp(worlds, seen))
        closes = (done > 0) & (done % self.batches == 0)
        total = total + closes * (worlds[:, 0] - worlds[:, 1])
        return -(done + 1) * drift, torch.cat([total[:, None], worlds], dim=1)

    def log_ratio(self, parameters: Tensor) -> Tensor:
        positions = self.positions(parameters)
        registers = self.read(positions)[1]
        left = -self._steps(positions) % self.batches
        worlds = torch.logaddexp(registers[:, 1:], left.log()[:, None])  # Each has the ratio 1.
        return registers[:, 0] + (left > 0) * (worlds[:, 0] - worlds[:, 1])

    def _steps(self, positions: Tensor) -> Tensor:
        return (-positions[:, 0] / (self.batch * self.against)).round()
