"""Losses crafted for the records that both worlds share, so that training keeps a canary's trace.

Each is one record whose gradient depends on the current parameters and on nothing else. The
mechanism clips it like any other.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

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
    canaries: int
    """The first so many coordinates each belong to one canary, and are treated alike."""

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
    """The loss -slope |x - position| in each canary's coordinate, flat at the starting point.

    So the first step is left to the canary and the noise, and later ones drive the model away
    from the ridge, on whichever side it fell.
    """

    position: float
    slope: float

    def pushes(self, positions: Tensor) -> Tensor:
        pushes = torch.zeros_like(positions)
        x = positions[:, : self.canaries]
        pushes[:, : self.canaries] = self.slope * (x - self.position).sign() * (x != 0)
        return pushes


@dataclass(frozen=True)
class Recorder(Landscape):
    """A landscape that keeps the log-likelihood ratio of all past steps in the parameters.

    A canary's coordinate holds the last step's noisy sum. Each step reads it, clears it, and adds
    its evidence to that canary's registers. These are written at a `gain` so large that
    later noise is negligible, and a large `batch` shares that push so that none of it is clipped.
    """

    batch: float
    gain: float
    variance: float
    """The noise's variance, in squared clip norms."""
    means: tuple[float, float]
    """The canary's push in the members' world, and in the non-members'."""

    registers: ClassVar[int]
    """How many each canary has."""

    @abstractmethod
    def read(self, sums: Tensor, registers: Tensor) -> tuple[Tensor, Tensor]:
        """Where the `sums` [R, K] go next, and the `registers` [registers, R, K] after them."""

    @abstractmethod
    def log_ratio(self, parameters: Tensor) -> Tensor:
        """[R, K]: the log-likelihood ratio of all the steps, the last included, plus a constant."""

    def parts(self, positions: Tensor) -> Tensor:
        """[1 + registers, R, K]: a view of the canaries' coordinates, and of their registers."""
        count = 1 + self.registers
        return positions[:, : count * self.canaries].unflatten(1, (count, -1)).transpose(0, 1)

    def advanced(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        parts = self.parts(positions)
        return self.read(parts[0], parts[1:] / self.gain)

    def pushes(self, positions: Tensor) -> Tensor:
        sums, registers = self.advanced(positions)
        wanted = positions.clone()
        parts = self.parts(wanted)
        parts[0], parts[1:] = sums, self.gain * registers
        return wanted.sub_(positions).div_(self.batch)

    def evidence(self, sums: Tensor, mean: float) -> Tensor:
        """The log density of `sums` under this mean, over that under the mean 0."""
        return (sums - mean / 2).mul_(mean / self.variance)


@dataclass(frozen=True)
class PoissonRecorder(Recorder):
    """The recorder for Poisson sampling. Steps are independent, so one register sums them."""

    registers: ClassVar = 1

    rate: float

    def read(self, sums: Tensor, registers: Tensor) -> tuple[Tensor, Tensor]:
        for sign, mean in zip((1, -1), self.means, strict=True):
            if mean:
                ratios = self.evidence(sums, mean).clamp_(-700, 700).exp_()
                registers[0].add_(ratios.mul_(self.rate).add_(1 - self.rate).log_(), alpha=sign)
        return sums.new_zeros(()), registers

    def log_ratio(self, parameters: Tensor) -> Tensor:
        return self.advanced(self.positions(parameters))[1][0]


@dataclass(frozen=True)
class ShuffleRecorder(Recorder):
    """The recorder for shuffling, in which the other records all push against the canary.

    A shuffled batch has a fixed size, so the one that holds the canary's slot lacks one of those
    pushes. That marks it in both worlds, and the canary's own push comes on top. The drift of the
    canary's coordinate counts the steps. The registers hold the finished epochs' log ratio, and
    each world's log-likelihood summed over this epoch's batches.

    Several canaries share the one clip norm that opposes them, so each is marked less.
    """

    registers: ClassVar = 3

    batches: int

    @property
    def against(self) -> float:
        """Each record's push, which leaves room within the clip norm for writing the registers."""
        return 0.995 / math.sqrt(self.canaries)

    def read(self, sums: Tensor, registers: Tensor) -> tuple[Tensor, Tensor]:
        drift, done = self.batch * self.against, self._steps(sums)
        others = (self.canaries - 1) / self.batches * self.against  # Their marks, on average.
        sums = sums + done * drift - others
        seen = torch.stack([self.evidence(sums, mean + self.against) for mean in self.means])
        opens = (done - 1) % self.batches == 0
        worlds = torch.where(opens, seen, torch.logaddexp(registers[1:], seen))
        closes = (done > 0) & (done % self.batches == 0)
        total = registers[0] + closes * (worlds[0] - worlds[1])
        return -(done + 1) * drift, torch.cat([total[None], worlds])

    def log_ratio(self, parameters: Tensor) -> Tensor:
        positions = self.positions(parameters)
        registers = self.advanced(positions)[1]
        left = -self._steps(positions[:, : self.canaries]) % self.batches
        worlds = torch.logaddexp(registers[1:], left.log())  # Each has the ratio 1.
        return registers[0] + (left > 0) * (worlds[0] - worlds[1])

    def _steps(self, sums: Tensor) -> Tensor:
        return (-sums / (self.batch * self.against)).round()
