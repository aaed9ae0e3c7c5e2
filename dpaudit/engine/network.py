"""A module and a data set as stacked records, on the fastest path that is right for them."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dpaudit.core.errors import AuditError
from dpaudit.core.training import Clipping
from dpaudit.engine.chain import Chain
from dpaudit.engine.functional import Functional, Loss
from dpaudit.engine.layout import Layout
from dpaudit.engine.tracing import find_links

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


def stack(module: nn.Module, inputs: Tensor, targets: Tensor, loss: Loss | None = None) -> Network:
    """The stacked form of `module`, checked on the few records given. The default loss is
    cross-entropy."""
    for name, layer in module.named_modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) or getattr(
            layer, "track_running_stats", False
        ):
            raise AuditError(
                f"task.model: the layer {name!r} ({type(layer).__name__}) mixes the records of a "
                "batch, which per-record clipping cannot bound. Use GroupNorm or LayerNorm."
            )
    general = Functional(module, loss or F.cross_entropy)
    if general.layout.size == 0:
        raise AuditError("task.model: the model has no trainable parameters.")
    start = general.layout.flatten(module)[None]
    expected = general.losses(start, inputs, targets)
    classifies = loss is None and targets.dim() == 1 and not targets.is_floating_point()
    if classifies and (links := find_links(module)):
        chain = Chain(general.layout, links)
        fits = inputs[0].numel() == general.layout.shapes[links[0].weight][1]
        if fits and torch.allclose(chain.losses(start, inputs, targets), expected, 1e-4, 1e-5):
            return chain
    return general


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
            correct += (self.network.outputs(parameters, inputs).argmax(2) == targets).sum(1)
        return correct / len(self)

    def _select(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        index = torch.from_numpy(rows).to(self.inputs.device)
        return self.inputs.index_select(0, index), self.targets.index_select(0, index)
