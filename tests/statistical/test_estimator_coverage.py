"""The bounds against simulation. benchmarks/validity.py is the larger study."""

import itertools
import math

import numpy as np
import pytest
import simulation
from helpers import SURE
from scipy import stats
from statsmodels.stats.proportion import proportion_confint

from dpaudit.core.curves import TradeoffCurve
from dpaudit.core.profiles import GaussianProfile
from dpaudit.estimators import auc, claims, clopper_pearson, tail
from dpaudit.estimators.by_run import ByRun
from dpaudit.estimators.ranks import Ranking

KEEP = math.e / (1 + math.e)
# Each pair: a draw of (members, non-members), the true epsilon at 1e-5, and the least valid mu.
PAIRS = {
    "identical": (lambda r, n: r.normal(size=(2, n)), 0.0, 0.0),
    "gaussian": (lambda r, n: r.normal([[1], [0]], size=(2, n)), 4.3772, 1.0),
    "laplace": (
        lambda r, n: r.laplace([[1], [0]], size=(2, n)),
        1.0,
        -2 * stats.norm.ppf(math.exp(-0.5) / 2),
    ),
    "response": (
        lambda r, n: r.random((2, n)) < [[KEEP], [1 - KEEP]],
        1.0,
        2 * stats.norm.ppf(KEEP),
    ),
    "ties": (lambda r, n: r.integers(3, size=(2, n)), 0.0, 0.0),
}


@pytest.mark.parametrize("name", PAIRS)
def test_bounds_rarely_exceed_the_truth(name):
    """A bound exceeds the truth just when the true value is rejected, which is quicker to ask."""
    draw, epsilon, mu = PAIRS[name]
    rng, ceiling = np.random.default_rng(0), TradeoffCurve.from_epsilon(epsilon, 1e-5)
    law, failures = auc.AucLaw(TradeoffCurve.from_mu(mu), 200, 200), np.zeros(3)
    for _ in range(1000):
        ranking = Ranking.of(*draw(rng, 200))
        failures += [
            tail.p_value(tail.counts(ranking), ceiling) <= 0.05,
            law.p_value(auc.statistic(ranking)) <= 0.05,
            clopper_pearson.from_scores(ranking, 1e-5, 0.05).epsilon > epsilon,
        ]
    assert failures.max() <= 73


def test_bounds_are_tight_on_a_gaussian_pair():
    rng, found = np.random.default_rng(0), []
    for _ in range(150):
        ranking = Ranking.of(*PAIRS["gaussian"][0](rng, 2500))
        gaussian = GaussianProfile(auc.mu_lower(ranking, 0.05)).epsilon(1e-5)
        found.append([tail.epsilon_lower(tail.counts(ranking), 1e-5, 0.05), gaussian])
    assert np.all(np.mean(found, axis=0) >= [1.9, 4.05])


def test_ties_cost_little():
    """The true epsilon is 1. One 95% bound has a deviation of 0.023, and their mean of 0.005."""
    rng = np.random.default_rng(0)
    counts = [tail.counts(Ranking.of(*PAIRS["response"][0](rng, 5000))) for _ in range(20)]
    assert 0.85 < np.mean([tail.epsilon_lower(each, 1e-5, 0.05) for each in counts]) < 1
    assert tail.epsilon_lower(counts[0], 1e-5, 1 - SURE) <= 1


@pytest.mark.parametrize(
    ("mu", "m", "n"), [(0, 3, 4), (1, 12, 12), (3, 30, 10), (1, 150, 60), (4, 100, 100)]
)
def test_the_auc_bound_is_above_the_simulated_tail(mu, m, n):
    rng, trials = np.random.default_rng(0), 30_000
    ranks = stats.rankdata(
        np.hstack([rng.normal(mu, 1, (trials, m)), rng.normal(0, 1, (trials, n))]), axis=1
    )
    areas = (ranks[:, :m].sum(1) - m * (m + 1) / 2) / (m * n)
    law = auc.AucLaw(TradeoffCurve.from_mu(mu), m, n)
    for area in np.quantile(areas, [0.8, 0.95, 0.99, 0.999], method="higher"):
        least, _ = proportion_confint((areas >= area).sum(), trials, 0.001, "beta")
        assert law.p_value(area) >= least


def test_the_verdict_sees_a_rare_large_leak_that_the_auc_misses():
    members, others = np.random.default_rng(0).normal(size=(2, 2000))
    members[:100] += 50
    ranking, curve = Ranking.of(members, others), TradeoffCurve.from_mu(0.5)
    assert ranking.auc < curve.auc and claims.p_value(ranking, curve) < 1e-6


def test_the_power_estimate_matches_simulation():
    rng, curve = np.random.default_rng(0), TradeoffCurve.from_mu(0.9)
    mu = claims.detectable_separation(curve, (300, 300), 0.001)
    draws = (Ranking.of(*rng.normal([[mu], [0]], size=(2, 300))) for _ in range(300))
    assert 0.72 < np.mean([claims.p_value(ranking, curve) <= 0.001 for ranking in draws]) < 0.9


@pytest.mark.parametrize("kind", simulation.MANY_CANARIES)
def test_the_bound_by_runs_rarely_exceeds_the_truth_and_comes_near_it(kind):
    rng, curve = np.random.default_rng(0), TradeoffCurve.from_epsilon(1.0, 1e-5)
    samples = [ByRun.of(*simulation.many_canaries(kind, rng, 250, 64)) for _ in range(200)]
    found = np.array([sample.epsilon_lower(1e-5, 0.05) for sample in samples])
    assert (found > 1).sum() <= 20 and found.mean() > 0.5
    assert sum(sample.p_value(curve) <= 0.05 for sample in samples) <= 20


def test_tied_guesses_count_as_their_mean_over_every_order():
    scores, member = np.array([2, 1, 1, 1, 0, 0]), np.array([1, 1, 0, 1, 1, 0], bool)
    orders = [np.lexsort((order, scores)) for order in itertools.permutations(range(6))]
    right = [int(member[order[-1]]) + int(not member[order[0]]) for order in orders]
    assert ByRun.of(scores[None], member[None]).accuracies[1, 2] == pytest.approx(
        np.mean(right) / 2
    )


def test_guessing_at_one_end_proves_a_leak_that_only_high_scores_show():
    """A member is flagged 1 time in 20, and a non-member e^3 times less often."""
    rng = np.random.default_rng(0)
    member = rng.random((2000, 400)) < 0.5
    flagged = rng.random(member.shape) < np.where(member, 0.05, 0.05 / np.exp(3))
    scores = flagged + rng.random(member.shape)
    both, either = (
        ByRun.of(scores, member, one).epsilon_lower(1e-5, 1e-3) for one in (False, True)
    )
    assert both < 1.1 and 2.6 < either < 3
