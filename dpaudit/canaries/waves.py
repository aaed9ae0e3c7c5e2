"""Crafted losses that alternate between two values, for training that compares losses."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from dpaudit.core.training import Clipping


@dataclass(frozen=True)
class SquareWaves:
    """Record i has the loss `heights[i]` or its negative, in turn along `direction`."""

    origin: Tensor
    direction: Tensor
    period: float
    heights: Tensor

    def __len__(self) -> int:
        return len(self.heights)

    def losses(self, parameters: Tensor, rows: np.ndarray) -> Tensor:
        # The origin is mid-crest, so that rounding cannot change the loss there.
        phase = ((parameters - self.origin) @ self.direction / self.period + 0.25) % 1
        return (0.5 - phase).sign()[:, None] * self.heights[rows]

    def add_gradients(
        self, parameters: Tensor, rows: np.ndarray, clipping: Clipping, total: Tensor
    ) -> None:
        """The gradient is zero wherever it exists."""
