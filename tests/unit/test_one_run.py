"""One-run estimators, group privacy and LiRA, against reference values."""

import math

import numpy as np
import pytest
from scipy import stats

from dpaudit import AuditError
from dpaudit.attacks import membership
from dpaudit.core.curves import TradeoffCurve
from dpaudit.estimators import one_run
from dpaudit.estimators.ranks import Ranking
from dpaudit.estimators.samples import IndependentRuns, ManyCanaries


@pytest.mark.parametrize(
    ("counts", "delta", "steinke", "mahloujifar", "xiang"),
    [
        ((100, 100, 75), 0.0, 0.702214, 0.404312, 0.872534),
        ((100, 100, 75), 1e-4, 0.699467, 0.404312, 0.872534),
        ((1000, 100, 75), 1e-4, 0.672985, 0.269495, 0.337129),
        ((100_000, 1510, 1439), 1e-5, 2.675851, 0.783859, 0.943823),
        ((10_000, 2500, 2136), 1e-5, 1.673540, 0.606218, 0.952364),
        ((1000, 100, 95), 1e-5, 2.165176, 0.786812, 0.975224),
    ],
)
def test_reference_values(counts, delta, steinke, mahloujifar, xiang):
    found = [one_run.Guesses(*counts)]
    ours = (
        one_run.steinke(found, delta, 0.05),
        one_run.mahloujifar(found, 0.05),
        one_run.xiang(found, 0.05),
    )
    assert ours == pytest.approx((steinke, mahloujifar, xiang), abs=5e-6)
    assert 0.05 <= one_run.curve_p_value(found[0], TradeoffCurve.from_mu(mahloujifar)) < 0.06


def test_unfair_coins_are_refused():
    with pytest.raises(AuditError, match="fair coins"):
        ManyCanaries(np.zeros((1, 5000)), np.arange(5000)[None] < 4500)


def test_copies_are_corrected_by_group_privacy():
    assert TradeoffCurve.from_mu(0.2).for_group(7).auc == pytest.approx(
        TradeoffCurve.from_mu(1.4).auc, abs=2e-4
    )
    ranking = Ranking.of(*np.random.default_rng(0).normal([[2], [0]], size=(2, 2000)))
    one, four = IndependentRuns(ranking), IndependentRuns(ranking, 4)
    assert four.mu_lower(0.05) == one.mu_lower(0.05) / 4
    assert (
        one.epsilon_lower(0, 0.05) / 4
        <= four.epsilon_lower(0, 0.05) + 1e-5
        < one.epsilon_lower(0, 0.05) / 2
    )


def test_lira_is_the_gaussian_log_likelihood_ratio():
    references = np.array([[4.0], [8.0], [-1.0], [1.0]])
    score = membership.lira(np.array([3.0]), references, references > 2)
    expected = stats.norm.logpdf(3, 6, 2) - stats.norm.logpdf(3, 0, 1)
    assert score[0] == pytest.approx(expected + math.log(2))  # Up to a constant for all records.
