"""The bounds against closed forms and other libraries."""

import numpy as np
import pytest
from helpers import gaussians
from scipy import integrate, stats
from sklearn.metrics import roc_auc_score
from statsmodels.stats.proportion import proportion_confint

from dpaudit.core.curves import TradeoffCurve
from dpaudit.estimators import auc, clopper_pearson, shape, tail
from dpaudit.estimators.ranks import Ranking


def test_the_auc_bound_nears_the_normal_tail_on_many_scores():
    law = auc.AucLaw(TradeoffCurve.from_mu(1.0), 10**6, 10**6)
    assert 0.05 < law.p_value(law.curve.auc + 1.645 * law.deviation) < 0.053


def test_the_tail_probability_is_the_integral_rounded_up():
    def integrand(u):
        return stats.beta.pdf(u, 10, 491) * stats.beta.cdf(2 * u, 40, 361)

    exact = integrate.quad(integrand, 0, 0.5, points=[0.02, 0.05])[0]
    ours = tail.TailCount(9, 40, 400, 500).probability(lambda u: np.minimum(2 * u, 1))
    assert exact <= ours <= 1.05 * exact


@pytest.mark.parametrize(
    ("false_positives", "false_negatives", "size", "epsilon"),
    [
        (0, 0, 100, 3.28133597),
        (10, 20, 100, 1.39090418),
        (771, 771, 2500, 0.72213272),
        (5, 2200, 2500, 3.1382592),
        (1250, 1250, 2500, 0),
    ],
)
def test_clopper_pearson_at_a_fixed_threshold(false_positives, false_negatives, size, epsilon):
    bound = clopper_pearson.from_counts(false_positives, false_negatives, (size, size), 1e-5, 0.05)
    assert bound.epsilon == pytest.approx(epsilon)
    assert bound.fpr_upper == pytest.approx(
        proportion_confint(false_positives, size, 0.05, "beta")[1]
    )


@pytest.mark.parametrize("seed", range(4))
def test_the_reported_counts_are_those_of_the_reported_threshold(seed):
    members, others = gaussians(seed, 400).round(1)
    ranking = Ranking.of(members, others)
    bound = clopper_pearson.from_scores(ranking, 1e-5, 0.05)
    guess = np.greater if bound.rule == "score > threshold" else np.greater_equal
    assert bound.true_positives == guess(members, bound.threshold).sum()
    assert bound.false_positives == guess(others, bound.threshold).sum()
    assert ranking.auc == pytest.approx(roc_auc_score([1] * 400 + [0] * 400, [*members, *others]))


@pytest.mark.parametrize(
    ("law", "size", "least", "most"),
    [("normal", 100, 0, 8), ("normal", 2000, 0, 8), ("laplace", 2000, 195, 200)],
)
def test_the_shape_test_keeps_its_level_and_sees_laplace_noise(law, size, least, most):
    draw = getattr(np.random.default_rng(0), law)
    pairs = (Ranking.of(*draw([[1], [0]], size=(2, size))) for _ in range(200))
    assert least <= sum(map(shape.rejects_gaussian, pairs)) <= most
