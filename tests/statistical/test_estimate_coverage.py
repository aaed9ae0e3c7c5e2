"""`dpaudit.estimate` on scores whose true privacy is known."""

import math

import numpy as np
import pytest
from helpers import bounds, gaussians, sure
from scipy import stats

import dpaudit
from dpaudit import AuditError


def test_one_distribution_rarely_shows_leakage():
    positive = np.sum([bounds(*gaussians(seed, 100, 0)) > 0 for seed in range(120)], axis=0)
    assert positive.max() <= stats.binom.ppf(0.999, 120, 0.05)


def test_randomized_response_is_not_overstated():
    keep = math.e / (1 + math.e)
    result = dpaudit.estimate(*(np.random.default_rng(0).random((2, 5000)) < [[keep], [1 - keep]]))
    assert sure(result).epsilon_lower <= 1 < result.epsilon_gaussian
    assert not result.epsilon_gaussian_applies and "if Gaussian" not in str(result)


def test_the_one_run_method_refuses_unfair_coins():
    scores = np.random.default_rng(0).normal(size=5000)
    with pytest.raises(AuditError, match="fair coins"):
        dpaudit.estimate(scores[:4500], scores[4500:], one_run=True)
    assert sure(dpaudit.estimate(scores[:2480], scores[2480:], one_run=True)).epsilon_lower == 0


def test_more_scores_are_not_weaker_on_average():
    means = [
        np.mean([bounds(*gaussians(seed, size)) for seed in range(12)], axis=0)
        for size in (100, 1000, 10_000)
    ]
    assert (np.diff(means, axis=0) > 0).all()


def test_the_quoted_figures_cover_their_true_values():
    truths = {"auc": stats.norm.cdf(2**-0.5), "advantage": 2 * stats.norm.cdf(0.5) - 1}
    truths["tpr_at_fpr_0.01"] = stats.norm.cdf(stats.norm.ppf(0.01) + 1)
    found = [dpaudit.estimate(*gaussians(seed, 1000)).estimates for seed in range(40)]
    for key, truth in truths.items():
        assert sum(not f[key].interval[0] <= truth <= f[key].interval[1] for f in found) <= 7
        assert np.mean([f[key].value for f in found]) == pytest.approx(truth, abs=0.02)
