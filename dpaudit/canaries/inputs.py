"""Inputs crafted to leave a trace, for an adversary who can plant only data."""

from collections.abc import Callable

import torch
from torch import Tensor, func
from torch.nn import functional as F

from dpaudit.core import memory

Logits = Callable[[Tensor, Tensor], Tensor]
"""From one model's parameters [P] and inputs [B, ...] to its logits [B, classes], by autograd."""

_MOST_RECORDS = 8192
_PROBE = 1e-2  # The length of the finite difference that measures the data's response.


def least_varying(inputs: Tensor) -> Tensor:
    """ClipBKD's input: the direction that the data use least, as long as their mean input."""
    flat = inputs[:_MOST_RECORDS].flatten(1).double()
    memory.require(32 * flat.shape[1] ** 2, "adversary.name", "the inputs' principal directions")
    direction = torch.linalg.eigh(flat.T @ flat).eigenvectors[:, 0]
    direction = direction * direction[direction.abs().argmax()].sign()  # LAPACK leaves it open.
    return (direction * flat.norm(dim=1).mean()).to(inputs).view(inputs.shape[1:])


def optimised(
    first: Tensor,
    label: int,
    logits: Logits,
    shadows: Tensor,
    data: Tensor,
    clip: float,
    horizon: float,
    iterations: int,
) -> Tensor:
    """Improve the input `first` on the shadow models `shadows` [K, P], keeping its length.

    A canary shows best if its clipped gradient is of full length and points the same way in every
    model, and if `data` [B, ...] do not pull the model back along it. With c their curvature along
    it and `horizon` the sum of the learning rates, about 1 / (1 + horizon c / 2) of the squared
    separation survives. This maximises the product of the two.
    """
    target = torch.tensor([label])
    length = first.norm()
    with torch.no_grad():
        before = logits(shadows[-1], data)
        odds = before.softmax(1)

    def loss(parameters: Tensor, candidate: Tensor) -> Tensor:
        return F.cross_entropy(logits(parameters, candidate[None]), target)

    def merit(candidate: Tensor) -> Tensor:
        gradients = torch.stack([func.grad(loss)(model, candidate) for model in shadows])
        push = (gradients / gradients.norm(dim=1, keepdim=True).clamp(min=clip)).mean(0)
        change = (logits(shadows[-1] + _PROBE * push / push.norm(), data) - before) / _PROBE
        curvature = ((odds * change**2).sum(1) - (odds * change).sum(1) ** 2).mean()
        return 2 * push.norm().log() - torch.log1p(horizon * curvature / 2)

    best = first
    most = -torch.inf
    candidate = (first / length).requires_grad_()
    optimizer = torch.optim.Adam([candidate], lr=0.1 / first.numel() ** 0.5, maximize=True)
    with torch.enable_grad():
        for _ in range(iterations):
            value = merit(scaled := length * candidate / candidate.norm())
            if value > most:
                best = scaled.detach()
                most = value.item()
            (candidate.grad,) = torch.autograd.grad(value, candidate)
            optimizer.step()
    return best
