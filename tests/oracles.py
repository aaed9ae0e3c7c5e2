"""Per-record gradients by plain autograd in double precision, to hold the engine against."""

import copy

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from dpaudit.core.training import Clipping
from dpaudit.engine.dispatch import stack
from dpaudit.engine.network import slopes_of


def by_autograd(module, parameters, inputs, targets, clipping, loss=F.cross_entropy):
    module, totals, losses = copy.deepcopy(module).double(), [], []
    trained = [p for p in module.parameters() if p.requires_grad]
    inputs = inputs.double() if inputs.is_floating_point() else inputs
    for run, vector in enumerate(parameters.double()):
        nn.utils.vector_to_parameters(vector, trained)
        total = torch.zeros_like(vector)
        for i, (x, y) in enumerate(zip(inputs, targets, strict=True)):
            value = loss(module(x[None].clone()), y[None])
            pieces = torch.autograd.grad(value, trained, materialize_grads=True)
            gradient = torch.cat([piece.flatten() for piece in pieces])
            weight = 1 if clipping.weights is None else clipping.weights[run, i]
            total += weight * gradient * min(1, clipping.norm / gradient.norm())
            losses.append(value.item())
        totals.append(total)
    return torch.stack(totals), torch.tensor(losses).view(len(parameters), -1)


def assert_matches_autograd(module, inputs, targets, path, loss=None, runs=3, warning=None):
    """The module takes `path`, or a compiled one over it, and both are right."""
    network, warnings = stack(module, inputs[:4], targets[:4], loss)
    assert warning in warnings[0] if warning else not warnings
    if network.path == "compiled":
        assert_right(network, module, inputs, targets, loss, runs)
        network = network.general
    assert network.path == path, warnings
    assert_right(network, module, inputs, targets, loss, runs)


def assert_right(network, module, inputs, targets, loss=None, runs=3):
    start = network.layout.flatten(module)
    parameters = start + 0.1 * torch.randn(runs, len(start), dtype=start.dtype)
    weights = np.random.default_rng(0).integers(0, 3, (runs, len(inputs)))
    for clipping in (Clipping(1.5, weights), Clipping()):
        total = torch.ones_like(parameters)
        with torch.no_grad():
            network.add_gradients(parameters, inputs, targets, clipping, total)
            losses = network.losses(parameters, inputs, targets)
        expected, expected_losses = by_autograd(
            module, parameters, inputs, targets, clipping, loss or F.cross_entropy
        )
        scale = max(1.0, float(expected.abs().max()))
        torch.testing.assert_close(total.double() - 1, expected, rtol=0, atol=1e-5 * scale)
        torch.testing.assert_close(losses.float(), expected_losses, rtol=1e-5, atol=1e-5)
    directions = torch.randn(runs, 2, len(start), dtype=start.dtype) / len(start) ** 0.5
    if (slopes := slopes_of(network, parameters, directions, 0.5, inputs, targets)) is not None:
        ahead, behind = (
            network.losses((parameters[:, None] + side * directions).flatten(0, 1), inputs, targets)
            for side in (0.5, -0.5)
        )
        torch.testing.assert_close(slopes.flatten(0, 1), ahead - behind, rtol=1e-4, atol=1e-4)
