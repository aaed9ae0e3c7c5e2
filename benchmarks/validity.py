"""How often each lower bound exceeds the truth, at 95% confidence, in seeded simulations.

A bound exceeds the truth exactly when the true value is rejected, which is what is counted. The
early stopper is the worst one: it stops at the first look, up to 4,000 models, that is wrong.
"""

import argparse
import math
import sys
from pathlib import Path

import numpy as np
from scipy import stats

from dpaudit.core.curves import TradeoffCurve
from dpaudit.estimators import alpha_spending, auc, clopper_pearson, tail
from dpaudit.estimators.ranks import Ranking
from dpaudit.estimators.samples import ManyCanaries

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import simulation

KEEP = math.e / (1 + math.e)
# A draw of (members, non-members), the true epsilon at delta 1e-5, and the least valid mu.
PAIRS = {
    "Identical worlds": (lambda r, n: r.normal(size=(2, n)), 0.0, 0.0),
    "Gaussian": (lambda r, n: r.normal([[1], [0]], size=(2, n)), 4.377178, 1.0),
    "Laplace": (
        lambda r, n: r.laplace([[1], [0]], size=(2, n)),
        0.99998,
        -2 * stats.norm.ppf(math.exp(-0.5) / 2),
    ),
    "Randomized response": (
        lambda r, n: r.random((2, n)) < [[KEEP], [1 - KEEP]],
        0.999986,
        2 * stats.norm.ppf(KEEP),
    ),
    "Heavy ties": (lambda r, n: r.integers(3, size=(2, n)), 0.0, 0.0),
}


def wrong(ranking, epsilon, curve, level):
    """Whether epsilon_lower, mu_lower and the Clopper-Pearson bound exceed the truth."""
    return np.array(
        [
            tail.p_value(tail.counts(ranking), tail.region(epsilon, 1e-5)) <= level,
            auc.AucLaw(curve, *ranking.sizes).p_value(auc.statistic(ranking)) <= level,
            clopper_pearson.from_scores(ranking, 1e-5, level).epsilon > epsilon,
        ]
    )


def failures(name, trials, size, early):
    draw, epsilon, mu = PAIRS[name]
    rng, curve, total = np.random.default_rng(0), TradeoffCurve.from_mu(mu), np.zeros(3, int)
    for _ in range(trials):
        scores = draw(rng, size)
        stops = alpha_spending.interim_analyses(2 * size) if early else [(2 * size, 1.0)]
        total += np.any(
            [
                wrong(Ranking.of(*scores[:, : n // 2]), epsilon, curve, 0.05 * share)
                for n, share in stops
            ],
            axis=0,
        )
    return total


def by_runs(kind, trials):
    rng = np.random.default_rng(0)
    samples = (ManyCanaries(*simulation.many_canaries(kind, rng, 500, 64)) for _ in range(trials))
    return np.array([sample.epsilon_lower(1e-5, 0.05) for sample in samples])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trials = parser.parse_args().trials
    print("| Pair | `epsilon_lower` | `mu_lower` | Clopper-Pearson | The three, stopped early |")
    print("|---|---|---|---|---|")
    for name in PAIRS:
        fixed, early = failures(name, trials, 2500, False), failures(name, trials, 2000, True)
        print(
            f"| {name} | {' | '.join(map(str, fixed))} | {', '.join(map(str, early))} |", flush=True
        )
    print("\n| 64 canaries in 500 runs | Above the truth of 1 | Mean bound |\n|---|---|---|")
    for kind in simulation.MANY_CANARIES:
        bounds = by_runs(kind, trials)
        print(f"| {kind} | {(bounds > 0.999986).sum()} | {bounds.mean():.2f} |", flush=True)
