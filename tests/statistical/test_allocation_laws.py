"""Matrix mechanisms under balls-in-bins: their bounds, noise and audits against simulation."""

import numpy as np
import pytest
import torch
from helpers import BALLS_IN_BINS, bins_mechanism, bins_settings, block, final, flat
from scipy import linalg, stats

from dpaudit.accountants import allocation
from dpaudit.accountants.allocation import monte_carlo
from dpaudit.canaries.gradient import LinearLosses
from dpaudit.estimators.auc import separation
from dpaudit.mechanisms import factorisations


@pytest.mark.parametrize("seed", range(12))
def test_no_bound_falls_below_the_monte_carlo_interval(seed):
    rng = np.random.default_rng(seed)
    bins, delta = int(rng.integers(3, 14)), 10 ** rng.uniform(-7, -2)
    strategy = list(factorisations.STRATEGIES)[seed % 6]
    event = bins_mechanism(
        strategy, rng.integers(1, 4), bins, rng.integers(1, 4), rng.uniform(0.6, 4)
    )[1]
    best = allocation.best_per_direction(event, delta)
    for remove, profiles in ((True, best.remove), (False, best.add)):
        draws = monte_carlo.ImportanceSampler.for_tail(event, delta, remove).draw(rng, 40_000)
        assert min(profile.epsilon(delta) for profile in profiles) >= draws.epsilon(delta, -3.3) > 0


@pytest.mark.parametrize("strategy", [*factorisations.STRATEGIES, "own.npy"])
def test_the_noise_has_the_strategys_covariance(strategy):
    np.save(
        "own.npy",
        np.triu(np.tril(np.random.default_rng(0).uniform(0.2, 0.6, (8, 8))), -2) + np.eye(8),
    )
    mechanism, _ = bins_mechanism(strategy, 3, 4, 2, 2.0, learning_rate=1.0)
    runs = block(torch.zeros(100), flat(4, 100), 8, runs=600, threat_model="transcript")
    noise = torch.stack(next(mechanism.train(runs)).transcript).flatten(1).numpy()
    matrix = mechanism.matrix.times(np.eye(8))
    assert matrix.min() >= 0 and np.linalg.norm(matrix[:, 0]) == pytest.approx(1)
    np.testing.assert_allclose(np.cov(matrix @ noise), np.eye(8), atol=0.025)
    if strategy != "own.npy":
        np.testing.assert_allclose(matrix, linalg.toeplitz(matrix[:, 0], np.zeros(8)), atol=1e-12)


def test_the_final_models_law_follows_the_optimiser():
    mechanism, _ = bins_mechanism(
        "bisr", 3, 4, 2, 1.0, momentum=0.8, weight_decay=0.1, schedule="cosine", learning_rate=1.0
    )
    pushed = {"canary": LinearLosses(-torch.ones(1, 1)), "weights": np.ones((400, 1, 1))}
    shifts = final(mechanism.with_noise(0.0), torch.zeros(1), flat(4, 1), **pushed).unique()
    deviation = final(mechanism, torch.zeros(100), flat(4, 100), runs=400).std()
    np.testing.assert_allclose(
        shifts / deviation, np.sort(mechanism.on_linear_loss(None).means), rtol=0.02
    )


def test_audits_reach_the_final_model_value_and_the_transcripts(audit):
    values = bins_settings("identity", 1, 16, 1, 0.5) | {"models": 4000, "task.smoothness": 0.0}
    last = audit(values, BALLS_IN_BINS)
    assert separation(last.auc) == pytest.approx(0.5, abs=0.1) and last.verdict != "violated"
    every = audit(values | {"adversary.name": "transcript"}, BALLS_IN_BINS)
    rng, event = np.random.default_rng(0), bins_mechanism("identity", 1, 16, 1, 0.5)[1]
    remove, add = (
        monte_carlo.ImportanceSampler(event, side, ((side, 0),)).draw(rng, 20_000).losses
        for side in (True, False)
    )
    best = stats.mannwhitneyu(remove, -add).statistic / 20_000**2
    assert every.auc == pytest.approx(best, abs=0.025) and every.threat_model == "transcript"
