"""Plain autograd, on one record of one model at a time.

The fast paths are checked against it, and it trains whatever they cannot.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from dpaudit.core.training import Clipping
from dpaudit.engine.layout import Layout, substituted

Loss = Callable[[Tensor, Tensor], Tensor]
"""From a batch's outputs and targets to its loss. It is called on one record at a time."""


class Reference:
    """A `Network` that runs the module itself, with no stacking."""

    path = "one record at a time"

    def __init__(self, module: nn.Module, loss: Loss, penalty: float = 0.0) -> None:
        """`penalty` is the weight of an L2 term in each record's gradient: see `Penalised`."""
        self.module = module
        self.loss = loss
        self.penalty = penalty
        self.layout = Layout.of(module)
        self.training = True
        """The module's mode while gradients are taken. Everything else is in evaluation mode."""

    def logits(self, parameters: Tensor, inputs: Tensor) -> Tensor:
        """One run's outputs [B, ...] from its `parameters` [P], in a form autograd can follow."""
        with self._holding(parameters):
            return self.module.eval()(inputs.clone())  # It may change its input in place.

    def _holding(self, parameters: Tensor) -> AbstractContextManager[None]:
        views = self.layout.views(parameters[None])
        return substituted(self.module, {name: view[0] for name, view in views.items()})

    def outputs(self, parameters: Tensor, inputs: Tensor) -> Tensor:
        return torch.stack(
            [torch.cat([self.logits(run, x[None]) for x in inputs]) for run in parameters]
        )

    def losses(self, parameters: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
        losses = [
            self.loss(output[None], target[None]).sum()
            for run in self.outputs(parameters, inputs)
            for output, target in zip(run, targets, strict=True)
        ]
        return torch.stack(losses).view(len(parameters), -1)

    def add_gradients(
        self, parameters: Tensor, inputs: Tensor, targets: Tensor, clipping: Clipping, total: Tensor
    ) -> None:
        for run, start in enumerate(parameters):
            for row, (x, y) in enumerate(zip(inputs, targets, strict=True)):
                model = start.detach().requires_grad_()
                with torch.enable_grad(), self._holding(model):
                    output = self.module.train(self.training)(x[None].clone())
                    loss = self.loss(output, y[None]).sum()
                    gradient = torch.autograd.grad(loss, model)[0] + self.penalty * start
                own = clipping[run : run + 1, row : row + 1]
                sizes = list(clipping.tensors) or len(gradient)
                for into, part in zip(total[run].split(sizes), gradient.split(sizes), strict=True):
                    into += own.factors(part.square().sum().view(1, 1))[0] * part
