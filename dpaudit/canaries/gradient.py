"""Crafted gradients, as records whose loss is linear in the parameters."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dpaudit.core.events import Adjacency
from dpaudit.core.training import Clipping


@dataclass(frozen=True)
class LinearLosses:
    """Record i has the loss `slopes[i] . (parameters - origin)`, and so a constant gradient."""

    slopes: Tensor
    origin: Tensor | float = 0.0

    def __len__(self) -> int:
        return len(self.slopes)

    def losses(self, parameters: Tensor, rows: np.ndarray) -> Tensor:
        return (parameters - self.origin) @ self.slopes[rows].T

    def add_gradients(
        self, parameters: Tensor, rows: np.ndarray, clipping: Clipping, total: Tensor
    ) -> None:
        slopes = self.slopes[rows]
        total.addmm_(clipping.factors(slopes.square().sum(1).expand(len(total), -1)), slopes)


def crafted(gradients: Tensor, adjacency: Adjacency, origin: Tensor | float = 0.0) -> LinearLosses:
    """One slot per row of `gradients` [slots, P]. Under replace-one, non-members get minus it."""
    if adjacency == "replace-one":
        gradients = torch.stack([gradients, -gradients], dim=1).flatten(0, 1)
    return LinearLosses(gradients, origin)
