"""The path for a chain of linear layers and element-wise activations, under cross-entropy.

It uses ghost clipping. A record's gradient for a linear layer is the outer product of the layer's
error and its input. So its squared norm is the product of theirs, and the clipped sum is one matrix
product: no per-record gradient is ever formed. Tensors are [R, features, B], with the batch last,
and the runs share their batch, so the first layer of a whole block can be a single product.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from dpaudit.core.training import Clipping
from dpaudit.engine import products
from dpaudit.engine.layout import Layout

Activation = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Link:
    """A linear layer, by its parameters' names, and what is applied to its output."""

    weight: str
    bias: str | None
    activation: Activation | None = None


class Chain:
    """A `Network` of linear layers and element-wise activations."""

    path = "linear chain"

    def __init__(self, layout: Layout, links: list[Link]) -> None:
        self.layout = layout
        self.links = links

    def outputs(self, parameters: Tensor, inputs: Tensor) -> Tensor:
        """[R, B, classes]: the logits."""
        return self._logits(parameters, inputs).mT

    def losses(self, parameters: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
        return _cross_entropy(self._logits(parameters, inputs), targets)

    def two_point_slopes(
        self,
        parameters: Tensor,
        directions: Tensor,
        smoothing: float,
        inputs: Tensor,
        targets: Tensor,
    ) -> Tensor:
        """[R, K, B]: the losses' central differences along `directions` [R, K, P].

        The first layer is linear in its weights, so K + 1 of its products serve all 2K points.
        """
        (runs, count, _), (first, *others) = directions.shape, self.links
        named, moves = self.layout.views(parameters), self.layout.views(directions.flatten(0, 1))
        sides = parameters.new_tensor([smoothing, -smoothing])

        def at_points(centre: Tensor, move: Tensor) -> Tensor:
            shaped = sides.view(2, *[1] * (move.dim() + 1))
            return centre[:, None].addcmul(shaped, move.unflatten(0, (runs, count))).flatten(0, 2)

        def first_layer(weights: dict[str, Tensor]) -> Tensor:
            bias = weights[first.bias] if first.bias else None
            return products.times(
                inputs.flatten(1)[None, None], weights[first.weight][:, None], bias
            )

        value = at_points(first_layer(named)[:, 0], first_layer(moves)[:, 0]).mT
        for before, link in zip(self.links, others, strict=False):
            value = _activated(before.activation, value)
            names = filter(None, (link.weight, link.bias))
            value = _apply(
                link, {name: at_points(named[name], moves[name]) for name in names}, value
            )
        ahead, behind = _cross_entropy(value, targets).unflatten(0, (2, runs, count))
        return (ahead - behind).div_(2 * smoothing)

    def add_gradients(
        self, parameters: Tensor, inputs: Tensor, targets: Tensor, clipping: Clipping, total: Tensor
    ) -> None:
        named = self.layout.views(parameters)
        columns = inputs.flatten(1).T
        seen = [columns]
        pullbacks = []
        for link in self.links[:-1]:
            value, pullback = _activate(link.activation, _apply(link, named, seen[-1]))
            seen.append(value)
            pullbacks.append(pullback)
        error = _apply(self.links[-1], named, seen[-1]).softmax(1)
        error -= torch.zeros_like(error[0]).scatter_(0, targets[None], 1.0)
        errors = [error]
        for link, pullback in zip(self.links[:0:-1], pullbacks[::-1], strict=True):
            errors.insert(0, pullback(torch.bmm(named[link.weight].mT, errors[0])))

        into = self.layout.views(total)
        if clipping.tensors:
            for link, value, error in zip(self.links, seen, errors, strict=True):
                factors = clipping.factors(_squares(error) * _squares(value))
                _add_product(into[link.weight], error * factors[:, None], value)
                if link.bias:
                    into[link.bias] += (error * clipping.factors(_squares(error))[:, None]).sum(2)
            return

        norms = parameters.new_zeros(len(parameters), len(inputs))
        for link, value, error in zip(self.links, seen, errors, strict=True):
            input_norms = _squares(value)
            if link.bias is not None:  # A bias is the weight of an input that is always 1.
                input_norms += 1
            norms.addcmul_(_squares(error), input_norms)
        factors = clipping.factors(norms)[:, None]
        for link, value, error in zip(self.links, seen, errors, strict=True):
            _add_product(into[link.weight], error.mul_(factors), value)
            if link.bias:
                into[link.bias].add_(error.sum(2))

    def _logits(self, parameters: Tensor, inputs: Tensor) -> Tensor:
        named = self.layout.views(parameters)
        value = inputs.flatten(1).T
        for link in self.links:
            value = _activated(link.activation, _apply(link, named, value))
        return value


def _activated(activation: Activation | None, value: Tensor) -> Tensor:
    if activation is torch.relu:
        return value.relu_()
    return activation(value) if activation else value


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.log_softmax(1).gather(1, targets.expand(len(logits), 1, -1))[:, 0].neg_()


def _apply(link: Link, named: dict[str, Tensor], value: Tensor) -> Tensor:
    """The linear layer's output. `value` is [R, features, B], or [features, B] if runs share it."""
    weight = named[link.weight]
    if value.dim() == 2:
        result = (weight.flatten(0, 1) @ value).view(*weight.shape[:2], -1)
    else:
        result = torch.bmm(weight, value)
    return result.add_(named[link.bias][..., None]) if link.bias else result


def _add_product(into: Tensor, error: Tensor, value: Tensor) -> None:
    """into += error value^T"""
    if value.dim() == 3:
        into += torch.bmm(error, value.mT)
    else:
        flat = error.flatten(0, 1)
        # BLAS is several times slower when the result has only a few columns.
        summed = (value @ flat.T).T if len(value) < 32 else flat @ value.T
        into += summed.unflatten(0, error.shape[:2])


def _squares(value: Tensor) -> Tensor:
    """Each record's squared norm over the feature axis."""
    return (value * value).sum(-2)


def _activate(activation: Activation | None, value: Tensor) -> tuple[Tensor, Activation]:
    """The activation's output, and the function that carries an error back through it."""
    if activation is None:
        return value, lambda error: error
    if activation is torch.relu:
        value.relu_()
        backward = torch.ops.aten.threshold_backward.grad_input
        return value, lambda error: backward(error, value, 0, grad_input=error)
    with torch.enable_grad():
        result = activation(value.requires_grad_().clone())
    return result.detach(), lambda error: torch.autograd.grad(result, value, error)[0]
