"""The gauge under Opacus's hooks, which would write out a batch of its per-record gradients."""

from typing import Any

import torch
from torch import Tensor, nn

from dpaudit.gauge import rank_one


def hooks_on(layer: nn.Module) -> Any:
    """The object whose hooks take the layer's per-record gradients, if any."""
    owners = (getattr(hook, "__self__", None) for hook in layer._forward_hooks.values())
    return next((owner for owner in owners if hasattr(owner, "hooks_enabled")), None)


def is_ghost(hooks: Any) -> bool:
    return hasattr(hooks, "get_clipping_coef")


def is_hooked(model: nn.Module) -> bool:
    return any(hasattr(module, "autograd_grad_sample_hooks") for module in model.modules())


class GradSampler:
    """Gives a weight its `grad_sample`, as the hooks would if its layer were called."""

    def __init__(self) -> None:
        self.calls = 0
        self.rows: Tensor | int = 0

    def value(self, weight: Tensor, marked: Tensor, direction: Tensor, hooks: Any) -> Tensor:
        self.calls += 1
        gain = len(marked) if hooks.loss_reduction == "mean" else 1
        return _Sampled.apply(weight, marked, direction, gain, self)

    def add(self, weight: Any, rows: Tensor, direction: Tensor) -> None:
        """The calls of one pass add up, and passes are listed."""
        self.calls, self.rows = self.calls - 1, self.rows + rows
        if not self.calls:
            new, self.rows = rank_one.outer(self.rows, direction, 3), 0
            if getattr(weight, "_forward_counter", 0):  # A model of one layer hands it on itself.
                weight._current_grad_sample = new
                return
            old = getattr(weight, "grad_sample", None)
            earlier = old if isinstance(old, list) else [old]
            weight.grad_sample = new if old is None else [*earlier, new]


class _Sampled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, marked: Tensor, *others: Any) -> Tensor:
        ctx.held = weight, marked, *others
        return weight.new_zeros(len(marked), 1)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        weight, marked, direction, gain, sampler = ctx.held
        rows = incoming[:, 0] * marked
        sampler.add(weight, gain * rows, direction)
        return (rows.sum() * direction)[None], None, None, None, None
