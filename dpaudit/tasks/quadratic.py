"""A synthetic task whose curvature is known exactly. With zero curvature every loss is flat."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dpaudit.core import memory
from dpaudit.core.training import Clipping, Copies
from dpaudit.engine.layout import Layout
from dpaudit.tasks.problem import Problem
from dpaudit.tasks.settings import TaskSettings

_PUBLIC_RECORDS = 60


@dataclass(frozen=True)
class Quadratics:
    """Quadratic records: the i-th has the loss sum(curvatures w^2) / 2 + tilts[i] w[0]."""

    curvatures: Tensor
    tilts: Tensor

    def __len__(self) -> int:
        return len(self.tilts)

    def losses(self, parameters: Tensor, rows: np.ndarray) -> Tensor:
        bowl = parameters.square() @ self.curvatures / 2
        return bowl[:, None] + parameters[:, :1] * self.tilts[rows]

    def add_gradients(
        self, parameters: Tensor, rows: np.ndarray, clipping: Clipping, total: Tensor
    ) -> None:
        bowl = parameters * self.curvatures
        tilts = self.tilts[rows]
        factors = clipping.factors(bowl[:, 1:].square().sum(1, True) + (bowl[:, :1] + tilts) ** 2)
        total += factors.sum(1, True) * bowl
        total[:, 0] += factors @ tilts


def build(settings: TaskSettings) -> Problem:
    """The quadratic or flat problem, whose private records are all alike.

    Half the public ones tilt each way along coordinate 0, the flattest, so that methods which
    follow public gradients have some to follow.
    """
    records, dimension = settings.synthetic_shape
    memory.require(100 * dimension, "task.dimension", "one model")
    dtype = torch.float32 if settings.precision == "float32" else torch.float64
    start = torch.zeros(dimension, dtype=dtype)
    # The settings describe the sum of the n - 1 shared losses over n.
    curvatures = torch.linspace(*settings.curvature_range, dimension, dtype=dtype)
    curvatures *= records / max(records - 1, 1)
    tilts = start.new_tensor([1, -1]).repeat_interleave(_PUBLIC_RECORDS // 2)
    return Problem(
        Copies(Quadratics(curvatures, start.new_zeros(1)), records),
        start,
        Layout({"w": start.shape}),
        width=1,
        public=Quadratics(curvatures, tilts),
    )
