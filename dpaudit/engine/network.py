"""A stacked model, and a data set as records under it."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from dpaudit.core.training import Clipping
from dpaudit.engine.layout import Layout

_ROWS_AT_ONCE = 1024


class Network(Protocol):
    """R copies of one architecture. `inputs` [B, ...] and `targets` [B, ...] serve all runs."""

    path: str
    layout: Layout

    def outputs(self, parameters: Tensor, inputs: Tensor) -> Tensor: ...

    def losses(self, parameters: Tensor, inputs: Tensor, targets: Tensor) -> Tensor: ...

    def add_gradients(
        self, parameters: Tensor, inputs: Tensor, targets: Tensor, clipping: Clipping, total: Tensor
    ) -> None: ...


def slopes_of(network: Network, *given: Tensor | float) -> Tensor | None:
    """Its `two_point_slopes` [R, K, B], if it has a quicker way than the losses at 2K points."""
    method = getattr(network, "two_point_slopes", None)
    return method(*given) if method else None


@dataclass(frozen=True)
class NetworkRecords:
    """Real examples under a network's loss."""

    network: Network
    inputs: Tensor
    targets: Tensor

    def __len__(self) -> int:
        return len(self.inputs)

    def losses(self, parameters: Tensor, rows: np.ndarray) -> Tensor:
        return self.network.losses(parameters, *self._select(rows))

    def two_point_slopes(
        self, parameters: Tensor, directions: Tensor, smoothing: float, rows: np.ndarray
    ) -> Tensor | None:
        return slopes_of(self.network, parameters, directions, smoothing, *self._select(rows))

    def add_gradients(
        self, parameters: Tensor, rows: np.ndarray, clipping: Clipping, total: Tensor
    ) -> None:
        self.network.add_gradients(parameters, *self._select(rows), clipping, total)

    def accuracy(self, parameters: Tensor) -> Tensor | None:
        """[R]: the share of the records that each run classifies correctly, if they can be."""
        if self.targets.is_floating_point() or self.targets.dim() != 1:
            return None
        correct = torch.zeros(len(parameters), device=parameters.device)
        batches = zip(*(t.split(_ROWS_AT_ONCE) for t in (self.inputs, self.targets)), strict=True)
        for inputs, targets in batches:
            correct += (self.network.outputs(parameters, inputs).max(2).indices == targets).sum(1)
        return correct / len(self)

    def _select(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        index = torch.from_numpy(rows).to(self.inputs.device)
        return self.inputs.index_select(0, index), self.targets.index_select(0, index)
