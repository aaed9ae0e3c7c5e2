"""`epsilon_attainable`, against the mean bound of the best attack when it is simulated in full."""

import runpy

import numpy as np
import pytest
from helpers import ROOT

from dpaudit.core.curves import TradeoffCurve
from dpaudit.estimators import attainable
from dpaudit.estimators.samples import sample_of


@pytest.mark.parametrize("claim", [(1.0, 1.0, 1), (1.0, 0.1, 50), (0.5, 0.01, 100)])
def test_it_is_within_a_tenth_for_gaussian_and_sampled_claims(claim):
    compare = runpy.run_path(str(ROOT / "benchmarks/attainable.py"))["compare"]
    estimate, mean, error = compare(*claim, 1000, trials=150)
    assert estimate == pytest.approx(mean, rel=0.1) and error < 0.03 * mean


@pytest.mark.parametrize(("runs", "canaries", "copies"), [(2000, 1, 3), (1, 5000, 1), (300, 64, 1)])
def test_with_copies_and_with_many_canaries(runs, canaries, copies):
    rng, mu, bounds = np.random.default_rng(0), 1 / copies**0.5, []
    for _ in range(25):
        member = rng.random((runs, canaries)) < 0.5
        sample = sample_of(rng.normal(member * mu * copies), member, copies)
        bounds.append(sample.epsilon_lower(1e-5, 0.05))
    estimate = attainable.epsilon(sample, TradeoffCurve.from_mu(mu), 1e-5, 0.05)
    assert estimate == pytest.approx(np.mean(bounds), rel=0.1)
