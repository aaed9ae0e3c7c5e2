"""DP-SGD: clip each record's gradient, add Gaussian noise to the sum, and descend."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from dpaudit.core import randomness
from dpaudit.core.training import Block, Release, Weigh
from dpaudit.mechanisms.batches import BatchMechanism
from dpaudit.mechanisms.optimizer import Sgd
from dpaudit.mechanisms.sampling import members

if TYPE_CHECKING:
    from torch import Tensor


class DpSgd(Sgd, BatchMechanism):
    """Differentially private stochastic gradient descent."""

    name: str = "dp-sgd"

    def train(self, block: Block) -> Iterator[Release]:
        parameters = block.start.repeat(block.runs, 1)
        descend = self.descent(parameters, self.steps)
        divisor = self.divisor(len(block.shared))
        for step, batch in zip(range(block.stops[-1]), self.batches(block), strict=False):
            total = randomness.normal(block.private, parameters.shape, parameters)
            total *= self.noise_multiplier * self.clip
            for records, rows, weights in members(block, batch, step):
                total += records.gradient(parameters, rows, self._clipping(weights))
            descend(step, total, divisor)
            if step + 1 in block.stops:
                yield Release(parameters.clone(), step + 1)

    def _clipping(self, weights: np.ndarray | None) -> Weigh:
        def weigh(squared_norms: Tensor) -> Tensor:
            factors = squared_norms.rsqrt().mul_(self.clip).clamp_(max=1.0)
            return factors if weights is None else factors.mul_(factors.new_tensor(weights))

        return weigh
