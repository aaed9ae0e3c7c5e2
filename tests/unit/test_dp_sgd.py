"""DP-SGD's updates against Opacus and closed forms."""

import copy
import itertools

import pytest
import torch
from helpers import block, final, flat
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer, DPPerLayerOptimizer
from torch import nn

from dpaudit.canaries.gradient import crafted
from dpaudit.core.training import InsertionSchedule
from dpaudit.engine import gaussian_noise
from dpaudit.engine.dispatch import stack
from dpaudit.engine.network import NetworkRecords
from dpaudit.engine.reference import Reference
from dpaudit.mechanisms.dp_sgd import DpSgd
from dpaudit.tasks import models

SCHEDULERS = {
    "constant": lambda o, steps: torch.optim.lr_scheduler.ConstantLR(o, 1.0),
    "linear": lambda o, steps: torch.optim.lr_scheduler.LinearLR(o, 1.0, 0.0, steps),
    "cosine": lambda o, steps: torch.optim.lr_scheduler.CosineAnnealingLR(o, steps),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("mlp", {}),
        ("mlp", {"momentum": 0.9, "weight_decay": 0.05, "schedule": "cosine"}),
        ("linear", {"sampling": "poisson", "schedule": "linear"}),
        ("mlp", {"sampling": "shuffle"}),
        ("cnn", {"momentum": 0.5}),
        ("mlp", {"optimizer": "adam", "weight_decay": 0.05, "schedule": "cosine"}),
        ("mlp", {"clipping": "per-layer", "sampling": "shuffle"}),
        ("cnn", {"clipping": "per-layer", "optimizer": "adam", "sampling": "poisson"}),
    ],
)
def test_updates_equal_opacus_with_the_noise_fixed(model, settings, monkeypatch):
    torch.manual_seed(0)
    module = models.BUILT_IN[model]((16,), 3, [7])
    inputs, targets = torch.randn(41, 16), torch.randint(3, (41,))
    network = stack(module, inputs, targets)[0]
    start = network.layout.flatten(module)
    shared = NetworkRecords(network, inputs[:40], targets[:40])
    both = {"canary": NetworkRecords(network, inputs[40:], targets[40:]), "weights": [[[1]], [[0]]]}
    both["tensors"] = sizes = network.layout.sizes
    mechanism = DpSgd(steps=8, batch_size=10, clip=1.7, noise_multiplier=0.8, **settings)
    noise = torch.randn(8, 2, len(start))
    draws = iter(noise)
    monkeypatch.setattr(
        gaussian_noise, "normal", lambda rng, shape, like, scale: scale * next(draws)
    )
    ours = final(mechanism, start, shared, **both)

    for run in range(2):
        theirs = GradSampleModule(copy.deepcopy(module).train(), loss_reduction="mean")
        sgd = torch.optim.SGD(
            theirs.parameters(), 0.1, mechanism.momentum, weight_decay=mechanism.weight_decay
        )
        if mechanism.optimizer == "adam":
            sgd = torch.optim.Adam(theirs.parameters(), 0.01, weight_decay=mechanism.weight_decay)
        kind, clip = DPOptimizer, 1.7
        if mechanism.clipping == "per-layer":
            kind, clip = DPPerLayerOptimizer, [1.7 / len(sizes) ** 0.5] * len(sizes)
        optimizer = kind(sgd, noise_multiplier=0.8, max_grad_norm=clip, expected_batch_size=10)
        scheduler = SCHEDULERS[mechanism.schedule](sgd, 8)
        pieces = iter([p[0] for step in noise for p in network.layout.views(step[[run]]).values()])
        monkeypatch.setattr(
            "opacus.optimizers.optimizer._generate_noise",
            lambda std, pieces=pieces, **_: std * next(pieces),
        )
        for batch in itertools.islice(mechanism.batches(block(start, shared, 8, **both)), 8):
            rows = batch.rows if batch.weights is None else batch.rows[batch.weights[run]]
            rows = [*rows, 40] if run == 0 and batch.joined[0, 0] else rows
            optimizer.zero_grad()
            nn.functional.cross_entropy(theirs(inputs[rows]), targets[rows]).backward()
            optimizer.step()
            scheduler.step()
        expected = nn.utils.parameters_to_vector(theirs.parameters()).detach()
        torch.testing.assert_close(ours[run], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("model", ["mlp", "cnn"])
@pytest.mark.parametrize("rule", ["per-layer", "normalised"])
def test_every_path_clips_as_a_loop_over_the_records_does(model, rule):
    torch.manual_seed(0)
    module, inputs, targets = (
        models.BUILT_IN[model]((16,), 3, [7]),
        torch.randn(9, 16),
        torch.arange(9) % 3,
    )
    fast, expected = stack(module, inputs, targets)[0], 0
    for x, y in zip(inputs, targets, strict=True):
        loss = nn.functional.cross_entropy(module(x[None])[0], y)
        parts = [g.flatten() for g in torch.autograd.grad(loss, list(module.parameters()))]
        if rule == "per-layer":
            expected += torch.cat([g * min(1, 0.7 / len(parts) ** 0.5 / g.norm()) for g in parts])
        else:
            expected += 0.7 * torch.cat(parts) / (torch.cat(parts).norm() + 0.01)
    clipping = DpSgd(clip=0.7, clipping=rule).clipping_for(fast.layout.sizes)
    for network in (fast, Reference(module, nn.functional.cross_entropy)):
        total = torch.zeros(1, fast.layout.size)
        network.add_gradients(fast.layout.flatten(module)[None], inputs, targets, clipping, total)
        torch.testing.assert_close(total[0], expected)


@pytest.mark.parametrize(
    ("schedule", "count"),
    [(InsertionSchedule(), 10), (InsertionSchedule(3), 3), (InsertionSchedule(2, 1), 1)],
)
def test_the_canary_is_clipped_and_follows_its_schedule(schedule, count):
    mechanism = DpSgd(steps=10, batch_size=2, noise_multiplier=0.0, adjacency="replace-one")
    canary = crafted(torch.tensor([[30.0, 40.0]]), "replace-one")
    weights = [[[1, 0]], [[0, 1]]]
    moved = final(
        mechanism, torch.zeros(2), flat(4, 2), canary=canary, weights=weights, schedule=schedule
    )
    step = 0.1 * 0.5 / 2 * torch.tensor([0.6, 0.8])
    torch.testing.assert_close(moved, count * torch.stack([-step, step]))
