"""Many canaries in one model: coverage and power."""

import math

import numpy as np
import pytest
from helpers import sure
from scipy import stats

import dpaudit
from dpaudit.core.curves import TradeoffCurve
from dpaudit.estimators import one_run
from dpaudit.estimators.samples import ManyCanaries


def test_the_cosine_estimate_recovers_a_gaussian_sum():
    rng = np.random.default_rng(0)
    canaries = rng.standard_normal((1200, 20_000), np.float32) / math.sqrt(20_000)
    released = canaries[:600].sum(0) + rng.standard_normal(20_000)
    cosines = canaries @ released / np.linalg.norm(released)
    assert one_run.cosine_estimate(cosines[:600], cosines[600:]) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("runs", [1, 12])
def test_bounds_hold_when_canaries_leak_together(runs):
    """One 30% coin per run releases all its canaries at 80% accuracy. That is 0.848-GDP."""
    rng, failures = np.random.default_rng(0), np.zeros(3)
    for _ in range(300):
        member = rng.random((runs, 100)) < 0.5
        accuracy = np.where(rng.random((runs, 1)) < 0.3, 0.8, 0.5)
        sample = ManyCanaries((member == (rng.random(member.shape) < accuracy)) * 1.0, member)
        failures += [
            sample.mu_lower(0.05) > 0.8485,
            sample.epsilon_lower(1e-5, 0.05) > math.log(4),
            sample.p_value(TradeoffCurve.from_mu(0.8485)) <= 0.05,
        ]
    assert failures.max() <= stats.binom.ppf(0.999, 300, 0.05)


@pytest.mark.parametrize("shape", [(1, 2826), (32, 1024)])
def test_tied_scores_show_no_leakage(shape):
    rng = np.random.default_rng(0)
    samples = [ManyCanaries(np.zeros(shape), rng.random(shape) < 0.5) for _ in range(10)]
    assert (
        sum(
            s.epsilon_lower(1e-5, 0.05) > 0 or s.p_value(TradeoffCurve.from_mu(0.01)) < 0.05
            for s in samples
        )
        <= 2
    )


def test_many_canaries_give_the_same_bound_from_a_tenth_of_the_models(audit):
    audits = [audit({"models": 200, "adversary.canaries": 96, "seed": seed}) for seed in range(3)]
    for many in audits:
        assert many.scores.shape == (200, 96) and many.verdict == "consistent"
        assert sure(many).mu_lower < 1
        assert many.epsilon_lower > 1.6  # As 2,000 models give on average.
    # One bound is 0.90 with a deviation of 0.02, so this is four standard errors below their mean.
    assert np.mean([many.mu_lower for many in audits]) > 0.85
    assert (
        audit({"adversary.canaries": 96, "claim.noise_multiplier": 2 / 0.75}).verdict == "violated"
    )


def test_a_biased_coin_is_not_read_as_leakage():
    """Rules that guess at one end would give a positive bound in a third of these."""
    rng, member = np.random.default_rng(0), np.arange(1800)[None] < 1000
    samples = [
        ManyCanaries(rng.normal(size=(1, 1800)), member, own_coins=False) for _ in range(200)
    ]
    positive = sum(sample.epsilon_lower(1e-5, 0.05) > 0 for sample in samples)
    assert positive <= stats.binom.ppf(0.9999, 200, 0.05)
    assert dpaudit.estimate(
        *np.split(samples[0].scores[0] + 2 * member[0], [1000]), one_run=True
    ).epsilon_lower == pytest.approx(
        ManyCanaries(samples[0].scores + 2 * member, member, own_coins=False).epsilon_lower(
            1e-5, 0.05
        )
    )


def test_declared_guesses_need_no_correction_and_equal_their_bare_counts():
    members, others = np.random.default_rng(0).normal([[1], [0]], size=(2, 50_000))
    declared = dpaudit.estimate(members, others, one_run=True, guesses=1500)
    order = np.argsort(np.concatenate([members, others]))
    right = int((order[:750] >= 50_000).sum() + (order[-750:] < 50_000).sum())
    bare = dpaudit.estimate(one_run=True, guesses=1500, correct=right, canaries=100_000)
    assert declared.epsilon_lower == pytest.approx(bare.epsilon_lower, abs=0.01)
    assert (
        declared.epsilon_lower > dpaudit.estimate(members, others, one_run=True).epsilon_lower + 0.3
    )
