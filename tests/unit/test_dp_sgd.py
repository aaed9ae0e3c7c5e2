"""DP-SGD against Opacus, and its noise and sampling against their stated laws."""

import copy
import itertools

import numpy as np
import pytest
import torch
from helpers import block, final, flat, rng
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from scipy import stats
from torch import nn

from dpaudit.canaries.gradient import LinearLosses, crafted
from dpaudit.core.training import Schedule
from dpaudit.engine import gaussian_noise
from dpaudit.engine.dispatch import stack
from dpaudit.engine.network import NetworkRecords
from dpaudit.mechanisms import sampling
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
        optimizer = DPOptimizer(
            sgd, noise_multiplier=0.8, max_grad_norm=1.7, expected_batch_size=10
        )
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


def test_noise_has_the_stated_variance_and_no_run_shares_it():
    mechanism = DpSgd(steps=9, batch_size=5, clip=0.3, noise_multiplier=2.0, learning_rate=0.5)
    moved = final(mechanism, torch.zeros(2001), flat(10, 2001), runs=50).numpy()
    standard = moved / (0.5 * 0.3 * 2.0 * 3 / 5)
    assert standard.var() == pytest.approx(1, abs=0.02)
    assert np.abs(np.corrcoef(standard) - np.eye(50)).max() < 5 / np.sqrt(2001)


def test_the_noise_is_normal_out_to_its_tails():
    drawn = gaussian_noise.normal(rng(0), (4_000_003,), torch.empty(0)).double().numpy()
    assert stats.kstest(drawn, "norm").pvalue > 0.001
    for cut in (3, 4):
        beyond = int((np.abs(drawn) > cut).sum())
        assert stats.binomtest(beyond, len(drawn), 2 * stats.norm.sf(cut)).pvalue > 0.001
    for lag, power in itertools.product((1, 64, 128), (1, 2)):  # Lanes, pairs and rounds.
        assert abs(np.corrcoef(drawn[lag:] ** power, drawn[:-lag] ** power)[0, 1]) < 0.0025


@pytest.mark.parametrize(
    ("schedule", "count"), [(Schedule(), 10), (Schedule(3), 3), (Schedule(2, 1), 1)]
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


def test_poisson_draws_of_the_canary_are_made_in_each_run():
    mechanism = DpSgd(
        steps=20,
        sampling="poisson",
        sample_rate=0.25,
        noise_multiplier=0.0,
        clip=1.0,
        learning_rate=1.0,
    )
    canary = LinearLosses(-torch.ones(1, 1))
    uses = final(
        mechanism, torch.zeros(1), flat(4, 1), canary=canary, weights=np.ones((4000, 1, 1))
    )
    assert float(uses.mean()) == pytest.approx(5, abs=0.15)
    assert float(uses.var()) == pytest.approx(3.75, abs=0.4)


@pytest.mark.parametrize("slots", [1, 3])
def test_a_shuffle_uses_each_record_once_in_full_batches(slots):
    runs = block(torch.zeros(1), flat(12, 1), 3, weights=np.ones((3000, slots, 1)))
    uses, places = np.zeros((3000, 12)), []
    for batch in itertools.islice(sampling.shuffled(runs, 4), 3):
        assert np.all(batch.weights.sum(1) + batch.joined.sum(1) == 4)
        uses[:, batch.rows] += batch.weights
        places.append(batch.joined[:, 0])
    assert uses.max() == 1 and np.sum(places, axis=0).max() == 1
    np.testing.assert_allclose(np.mean(places, axis=1), 4 / (12 + slots), atol=0.035)
