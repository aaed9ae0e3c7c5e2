"""DP-SGD's noise and sampling against their stated laws."""

import itertools

import numpy as np
import pytest
import torch
from helpers import block, final, flat, rng
from scipy import stats

from dpaudit.canaries.gradient import LinearLosses
from dpaudit.engine import gaussian_noise
from dpaudit.mechanisms import sampling
from dpaudit.mechanisms.dp_sgd import DpSgd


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
