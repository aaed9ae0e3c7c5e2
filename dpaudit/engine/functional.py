"""The path for any module: per-record gradients from `torch.func`, a few runs at a time."""

from collections.abc import Callable

import torch
from torch import Tensor, func, nn

from dpaudit.core.training import Clipping
from dpaudit.engine.layout import Layout

Loss = Callable[[Tensor, Tensor], Tensor]
"""From a batch's outputs and targets to its loss. It is called on one record at a time."""

_GRADIENT_NUMBERS = 1 << 23  # Per-record gradients held at once.


def record_losses(loss: Loss, outputs: Tensor, targets: Tensor) -> Tensor:
    """[R, B] from `outputs` [R, B, ...] and `targets` [B, ...]."""

    def one(output: Tensor, target: Tensor) -> Tensor:
        return loss(output[None], target[None]).sum()

    return func.vmap(func.vmap(one), in_dims=(0, None))(outputs, targets)


class Functional:
    path = "torch.func"

    def __init__(self, module: nn.Module, loss: Loss, penalty: float = 0.0) -> None:
        """`penalty` is the weight of an L2 term in each record's gradient: see `Penalised`."""
        self.module, self.loss, self.penalty, self.layout = module, loss, penalty, Layout.of(module)

    def outputs(self, parameters: Tensor, inputs: Tensor) -> Tensor:
        """[R, B, ...], in evaluation mode."""
        return torch.stack([self.logits(run, inputs) for run in parameters])

    def logits(self, parameters: Tensor, inputs: Tensor) -> Tensor:
        """One run's outputs [B, ...] from its `parameters` [P], in a form autograd can follow."""
        named = {name: view[0] for name, view in self.layout.views(parameters[None]).items()}
        return func.functional_call(self.module.eval(), named, (inputs,))

    def losses(self, parameters: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
        return record_losses(self.loss, self.outputs(parameters, inputs), targets)

    def add_gradients(
        self, parameters: Tensor, inputs: Tensor, targets: Tensor, clipping: Clipping, total: Tensor
    ) -> None:
        def loss(named: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
            value = self.loss(func.functional_call(self.module, named, (x[None],)), y[None]).sum()
            if self.penalty:
                value = value + self.penalty / 2 * sum(p.square().sum() for p in named.values())
            return value

        self.module.train()
        by_record = func.vmap(func.grad(loss), in_dims=(None, 0, 0), randomness="different")
        by_run = func.vmap(by_record, in_dims=(0, None, None), randomness="different")
        runs, records = len(parameters), len(inputs)
        width = max(1, min(records, _GRADIENT_NUMBERS // self.layout.size))
        height = max(1, _GRADIENT_NUMBERS // (width * self.layout.size))
        norms = parameters.new_zeros(runs, records)
        for top in range(0, runs, height):
            some = slice(top, top + height)
            for left in range(0, records, width):
                rows = slice(left, left + width)
                named = by_run(self.layout.views(parameters[some]), inputs[rows], targets[rows])
                pieces = [g.reshape(*g.shape[:2], -1) for g in named.values()]
                norms[some, rows] = sum(torch.linalg.vector_norm(g, dim=2) ** 2 for g in pieces)
                factors = clipping.factors(norms)[some, None, rows]
                total[some] += torch.cat([(factors @ g)[:, 0] for g in pieces], dim=1)
