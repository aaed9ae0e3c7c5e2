"""Every path of the engine against plain autograd, one record and one model at a time."""

import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from dpaudit import AuditError
from dpaudit.core.training import Clipping
from dpaudit.engine import functional
from dpaudit.engine.network import stack


def by_autograd(module, parameters, inputs, targets, clipping, loss=F.cross_entropy):
    module, totals, losses = copy.deepcopy(module).double(), [], []
    trained = [p for p in module.parameters() if p.requires_grad]
    inputs = inputs.double() if inputs.is_floating_point() else inputs
    for run, vector in enumerate(parameters.double()):
        nn.utils.vector_to_parameters(vector, trained)
        total = torch.zeros_like(vector)
        for i, (x, y) in enumerate(zip(inputs, targets, strict=True)):
            value = loss(module(x[None]), y[None])
            pieces = torch.autograd.grad(value, trained, materialize_grads=True)
            gradient = torch.cat([piece.flatten() for piece in pieces])
            weight = 1 if clipping.weights is None else clipping.weights[run, i]
            total += weight * gradient * min(1, clipping.norm / gradient.norm())
            losses.append(value.item())
        totals.append(total)
    return torch.stack(totals), torch.tensor(losses).view(len(parameters), -1)


def assert_matches_autograd(module, inputs, targets, path, loss=None, runs=3):
    network = stack(module, inputs[:4], targets[:4], loss)
    assert network.path == path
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


@pytest.mark.parametrize("seed", range(16))
def test_random_chains(seed):
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    sizes = rng.integers(2, 45, rng.integers(2, 5)).tolist()
    kinds = [nn.ReLU] if seed % 2 else [nn.ReLU, nn.Tanh, nn.GELU, lambda: nn.ELU(inplace=True)]
    layers = []
    for before, after in itertools.pairwise(sizes):
        layers += [nn.Linear(before, after, bias=rng.random() < 0.7), rng.choice(kinds)()]
    records = int(rng.choice([1, 7, 32, 45]))
    inputs, targets = torch.randn(records, sizes[0]), torch.randint(sizes[-1], (records,))
    assert_matches_autograd(nn.Sequential(*layers[:-1]), inputs, targets, "linear chain")


@pytest.mark.parametrize(
    ("features", "records", "dtype"),
    [(5, 530, torch.float32), (700, 6, torch.float32), (5, 9, torch.float64)],
    ids=["long batch", "wide model", "double precision"],
)
def test_chains_past_the_fused_kernels_limits(features, records, dtype):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(features, 40), nn.ReLU(), nn.Linear(40, 3)).to(dtype)
    inputs, targets = torch.randn(records, features, dtype=dtype), torch.randint(3, (records,))
    assert_matches_autograd(module, inputs, targets, "linear chain", runs=2)


class Handwritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.first = nn.Linear(5, 3), nn.Linear(6, 5)

    def forward(self, x):
        hidden = F.leaky_relu(self.first(x.view(x.size(0), -1)), 0.2)
        return F.log_softmax(self.head(hidden), dim=1)


class BareParameter(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(6, 3))

    def forward(self, x):
        return torch.sin(x.flatten(1) @ self.matrix)


@pytest.mark.parametrize(
    ("kind", "path"), [(Handwritten, "linear chain"), (BareParameter, "torch.func")]
)
def test_a_forward_written_by_hand(kind, path, monkeypatch):
    monkeypatch.setattr(functional, "_GRADIENT_NUMBERS", 100)  # Forces several chunks.
    torch.manual_seed(0)
    assert_matches_autograd(kind(), torch.randn(9, 2, 3), torch.randint(3, (9,)), path)


def test_a_custom_loss():
    torch.manual_seed(0)
    inputs, targets = torch.randn(9, 6), torch.randn(9, 3)
    assert_matches_autograd(BareParameter(), inputs, targets, "torch.func", F.l1_loss)


def test_a_nan_parameter_is_not_hidden():
    module = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))
    inputs, targets = torch.ones(2, 3), torch.tensor([0, 1])
    network = stack(module, inputs, targets)
    parameters = network.layout.flatten(module).repeat(2, 1)
    parameters[0, 0] = torch.nan
    total = torch.zeros_like(parameters)
    network.add_gradients(parameters, inputs, targets, Clipping(1.0), total)
    assert total[0].isnan().any() and total[1].isfinite().all()


def test_batch_norm_is_refused_with_the_remedy():
    module = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4, affine=False))
    with pytest.raises(AuditError, match="GroupNorm"):
        stack(module, torch.ones(2, 3), torch.tensor([0, 1]))
