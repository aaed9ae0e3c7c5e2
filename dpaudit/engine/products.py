"""The stacked paths' matrix products, each through the quickest kernel that torch has for it.

On a CPU, torch's `@` goes to MKL, which leaves half of an AMD core's width unused. oneDNN uses it.
"""

from typing import Any

import torch
from torch import Tensor

_LEAST_PRODUCT = 1 << 20  # Multiplications. Below this, oneDNN's set-up costs more than it gains.
_LEAST_SIDE = 16


def is_large(values: Tensor, weight: Tensor) -> bool:
    """Whether each product of a matrix of `values` and one of `weight` is worth its own call."""
    sides = *values.shape[-2:], weight.shape[-2]
    is_ample = min(sides) >= _LEAST_SIDE and sides[0] * sides[1] * sides[2] >= _LEAST_PRODUCT
    is_plain = values.is_cpu and values.dtype == weight.dtype == torch.float32
    return is_ample and is_plain and torch.backends.mkldnn.is_available()


def times(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """values [R, G, N, columns] times the transpose of weight [R, G, rows, columns], plus `bias`.

    Either R may be 1, for all runs. `bias` is [R or 1, rows], and needs G = 1.
    """
    runs = max(len(values), len(weight))
    if values.shape[1] > 1 or not is_large(values, weight):
        found = values.expand(runs, -1, -1, -1) @ weight.mT
        return found if bias is None else found.add_(bias[:, None, None])
    if len(weight) == 1 and (bias is None or len(bias) == 1):
        pairs = [(values.flatten(0, 2), weight[0, 0])]
    else:
        pairs = list(zip(*(x[:, 0].expand(runs, -1, -1) for x in (values, weight)), strict=True))
    parts = [
        torch.ops.mkldnn._linear_pointwise(
            *pair, None if bias is None else bias[run % len(bias)], "none", [], ""
        )
        for run, pair in enumerate(pairs)
    ]
    whole = parts[0] if len(parts) == 1 else torch.stack(parts)
    return whole.view(runs, 1, values.shape[2], -1)


class Times(torch.autograd.Function):
    """`times`, with no gradient for the weight, which is made from its factors.

    The bias is [R or 1, B, rows], alike for all B records, and gets each one's own gradient.
    """

    @staticmethod
    def forward(context: Any, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight, context.runs = weight.detach(), len(values)
        context.bias = None if bias is None else bias.shape
        found = times(values, weight, None if bias is None else bias[:, 0])
        return found.detach()  # It is then no view, and so may change in place.

    @staticmethod
    def backward(context: Any, *errors: Tensor) -> Any:
        (error,), of_values, of_bias = errors, None, None
        if context.needs_input_grad[0]:
            of_values = times(error, context.weight.mT)
            of_values = of_values.sum_to_size(context.runs, *of_values.shape[1:])
        if context.needs_input_grad[2]:
            of_bias = (
                error[:, 0].unflatten(1, (context.bias[1], -1)).sum(2).sum_to_size(context.bias)
            )
        return of_values, None, of_bias
