"""Gradient canaries that travel as ordinary records, through a small layer added to the model."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpaudit.core.errors import AuditError

NAME = "dpaudit_canaries"
_MARK = -(2.0**15)  # A first feature that no real record has, exact in every float type.
_SIZE = 1e4


def marked_inputs(count: int, shape: tuple[int, ...]) -> np.ndarray:
    """[count, *shape]: the mark, and then the canary's number."""
    inputs = np.zeros((count, *shape), np.float32).reshape(count, -1)
    if inputs.shape[1] < 2:
        raise AuditError("kind: gradient canaries need inputs with at least two features.")
    inputs[:, 0], inputs[:, 1] = _MARK, np.arange(count)
    return inputs.reshape(count, *shape)


def attach(model: nn.Module, count: int) -> None:
    """Give each marked record with the label 0 a huge, constant gradient on one new weight.

    Other records' outputs and gradients are unchanged, and they never touch the new weights.
    """
    if hasattr(model, NAME):
        raise AuditError("model: it already has gradient canaries.")
    reference = next(model.parameters())
    head = nn.Linear(count, 1, bias=False, device=reference.device, dtype=reference.dtype)
    nn.init.zeros_(head.weight)
    model.add_module(NAME, _Head(head))
    model.register_forward_hook(_divert)


def detach(model: nn.Module) -> None:
    """Take the canaries' weights and their hook out of `model`, in place."""
    for module in list(model.modules()):
        if NAME in dict(module.named_children()):
            delattr(module, NAME)
            for key in [key for key, hook in module._forward_hooks.items() if hook is _divert]:
                del module._forward_hooks[key]


class _Head(nn.Module):
    """The added layer. It passes its input on, as `nn.Sequential` calls every child."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        return x


def _divert(model: nn.Module, inputs: tuple[Any, ...], logits: Tensor) -> Tensor:
    layer, flat = getattr(model, NAME).layer, inputs[0].flatten(1)
    marked, numbers = flat[:, :1] == _MARK, torch.arange(layer.in_features, device=flat.device)
    value = _SIZE * layer((marked & (flat[:, 1:2] == numbers)).to(layer.weight))
    first = torch.arange(logits.shape[1], device=flat.device) == 0
    return torch.where(marked, (value - value.detach() - 200) * first, logits)
