"""The layers that multiply by a weight, each applied to all runs and records at once.

A layer takes values [R, B, ...], where R is 1 if the runs share them, and a weight [R, ...].
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import graph
from torch.nn import functional as F

from dpaudit.engine.compiled.graph import Window
from dpaudit.engine.ghost import Factors
from dpaudit.engine.im2col import Im2Col
from dpaudit.engine.products import Times


@dataclass(frozen=True)
class Use:
    """What one application of a weight leaves behind for its gradients."""

    edge: graph.GradientEdge
    """Where autograd delivers the error, even if the output is later changed in place."""
    factors: Callable[[Tensor], Factors]
    """From that error to the factors of the weight's gradients."""
    groups: int = 1
    arranged: Callable[[Tensor], Tensor] = lambda summed: summed[:, 0]
    """From [R, G, rows, columns] to the weight's shape."""


LayerRule = Callable[..., tuple[Tensor, Use | None]]


def _use(output: Tensor, *others: Any) -> Use | None:
    return Use(graph.get_gradient_edge(output), *others) if output.requires_grad else None


def linear(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Use | None]:
    """A linear layer. Its `bias` [R, B, rows] gets each record's own gradient."""
    places = values.reshape(len(values), 1, values.shape[1], -1, values.shape[-1])
    runs = max(len(values), len(weight))
    is_common = bias is None or (len(bias) <= runs and (bias.shape[1] == 1 or not bias.stride(1)))
    output = Times.apply(places.flatten(2, 3), weight[:, None], bias if is_common else None)
    use = _use(output, lambda error: Factors(error.unflatten(2, places.shape[2:4]), places))
    output = output.view(runs, *values.shape[1:-1], -1)
    if bias is not None and not is_common:
        output = output + bias.view(*bias.shape[:2], *[1] * (values.dim() - 3), -1)
    return output, use


def transposed(
    values: Tensor, weight: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, Use | None]:
    """`linear`, for a weight that is stored as [inputs, outputs]."""
    output, use = linear(values, weight.mT, bias)
    if use is None:
        return output, None

    def factors(error: Tensor) -> Factors:
        found = use.factors(error)
        return Factors(found.right, found.left)

    return output, Use(use.edge, factors)


def embedding(padding: int | None, values: Tensor, weight: Tensor) -> tuple[Tensor, Use | None]:
    """An embedding's lookup. The row `padding` gets no gradient."""
    indices = values.reshape(len(values), 1, values.shape[1], -1).long()
    if indices.is_cpu and not 0 <= indices.min() <= indices.max() < weight.shape[1]:
        raise IndexError("an index is outside the embedding's table")
    runs = torch.arange(len(weight), device=weight.device).view(-1, 1, 1, 1)
    output = weight[runs, indices]

    def factors(error: Tensor) -> Factors:
        if padding is not None:
            error = error * (indices != padding % weight.shape[1])[..., None]
        return Factors(indices, error)

    return output.view(len(weight), *values.shape[1:], -1), _use(output, factors)


@dataclass(frozen=True)
class Convolution:
    """A convolution in any number of dimensions, as one matrix product through im2col.

    Channels come last in memory, which pooling layers are several times faster on.
    """

    window: Window
    groups: int

    def __call__(self, values: Tensor, weight: Tensor) -> tuple[Tensor, Use | None]:
        runs = len(weight)
        kernel = weight.shape[3:]
        groups = self.groups
        leading = values.shape[1 : -len(kernel) - 1]
        size = values.shape[-len(kernel) :]
        images = values.reshape(len(values), -1, groups, weight.shape[2], *size)
        images = images.transpose(1, 2).movedim(3, -1)
        pads = [side for pair in reversed(self.window.padding) for side in pair]
        if any(pads):
            images = F.pad(images, [0, 0, *pads])
        windows = Im2Col.apply(
            images.flatten(0, 2), kernel, self.window.stride, self.window.dilation
        )
        sides = windows.shape[1 : 1 + len(kernel)]
        columns = weight.shape[2] * math.prod(kernel)
        places = windows.view(len(values), groups, values.shape[1], -1, columns)
        matrix = weight.movedim(2, -1).reshape(runs, groups, -1, columns)
        output = Times.apply(places.flatten(2, 3), matrix, None)
        use = _use(
            output,
            lambda error: Factors(error.unflatten(2, places.shape[2:4]), places),
            groups,
            lambda summed: summed.reshape(runs, -1, *kernel, weight.shape[2]).movedim(-1, 2),
        )
        output = output.transpose(1, 2).reshape(runs, *leading, *sides, -1)
        return output.movedim(-1, -len(kernel) - 1), use


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`F.scaled_dot_product_attention` in plain steps, because `vmap` cannot run its dropout."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query * (query.shape[-1] ** -0.5 if scale is None else scale) @ key.mT
    if is_causal:
        later = torch.full(scores.shape[-2:], -math.inf, dtype=scores.dtype, device=scores.device)
        scores = scores + later.triu(1)
    if is_causal or attn_mask is None:
        return F.dropout(scores.softmax(-1), dropout_p) @ value
    is_boolean = attn_mask.dtype == torch.bool
    scores = scores.masked_fill(~attn_mask, -math.inf) if is_boolean else scores + attn_mask
    blind = scores.isneginf().all(-1, keepdim=True)
    return F.dropout(scores.masked_fill(blind, 0).softmax(-1) * ~blind, dropout_p) @ value
