"""An estimate of the mean `epsilon_lower` that an attack with a known ROC would get.

The audit's own estimator is run on scores that are drawn from that ROC. No model is involved, and
the result bounds nothing.
"""

import dataclasses

import numpy as np
from scipy import special

from dpaudit.core.curves import Roc
from dpaudit.estimators import tail
from dpaudit.estimators.ranks import TIE_RISK
from dpaudit.estimators.samples import IndependentRuns, ManyCanaries, Sample

_TRIALS = 2000
_KNOTS = np.array(
    [0, 0.2, 0.5, 0.8, 0.95, 1]
)  # The quantiles of the hits at which a bound is solved.
_EDGES = np.arange(-2.4, 4.81, 0.12)  # Of the cells of a false-positive rate, in deviations.
_MOST_TRIALS, _SCORES_DRAWN = 8, 100_000  # With many canaries.


def epsilon(sample: Sample, roc: Roc, delta: float, significance: float) -> float | None:
    """The estimate for a sample of this kind and size, or None if it has only counts."""
    rng = np.random.default_rng(0)
    if isinstance(sample, IndependentRuns):
        return _of_runs(sample, roc.repeated(sample.copies), delta, significance, rng)
    if not isinstance(sample, ManyCanaries):
        return None
    bounds = []
    for _ in range(min(max(_SCORES_DRAWN // sample.member.size, 1), _MOST_TRIALS)):
        rates = rng.random(sample.member.shape)
        scores = -np.where(sample.member, np.interp(rates, roc.tpr, roc.fpr), rates)
        bounds.append(dataclasses.replace(sample, scores=scores).epsilon_lower(delta, significance))
    return float(np.mean(bounds))


def _of_runs(
    sample: IndependentRuns, roc: Roc, delta: float, significance: float, rng: np.random.Generator
) -> float:
    """The tail test needs only the hits at a few ranks, so those are drawn, and not the scores."""
    sides = (roc, *sample.ranking.sizes), (roc.mirrored, *sample.ranking.sizes[::-1])
    corrected = significance * (1 - TIE_RISK) / sum(len(tail.ranks(n)) for *_, n in sides)
    bounds: list[np.ndarray] = []
    for curve, members, others in sides:
        ranks = np.array(tail.ranks(others))
        gaps = rng.gamma(np.diff([0, *(ranks + 1), others + 1]), size=(_TRIALS, len(ranks) + 1))
        tpr = curve(np.cumsum(gaps, axis=1)[:, :-1] / gaps.sum(axis=1, keepdims=True))
        shares = np.diff(np.clip(tpr, 0, 1), prepend=0, append=1).clip(0)
        hits = rng.multinomial(members, shares / shares.sum(1, keepdims=True)).cumsum(1)[:, :-1].T
        knots = np.quantile(hits, _KNOTS, axis=1, method="nearest").T
        solved = _bounds(ranks, knots, (members, others), delta, corrected, sample.copies)
        bounds += map(np.interp, np.log1p(hits), np.log1p(knots), solved)
    return float(np.max(bounds, axis=0).mean())


def _bounds(
    ranks: np.ndarray,
    hits: np.ndarray,
    sizes: tuple[int, int],
    delta: float,
    significance: float,
    copies: int,
) -> np.ndarray:
    """The tail test's bound for each of `hits` [ranks, knots], by a rough but quick quadrature."""
    members, others = sizes
    masses = np.diff(special.ndtr([-np.inf, *_EDGES[1:-1], np.inf]))
    middles = special.ndtr(-(_EDGES[1:] + _EDGES[:-1]) / 2)
    fpr = special.betainccinv(ranks[:, None] + 1, others - ranks[:, None], middles)[:, None]
    hits = hits[..., None]
    found, step = np.zeros(hits.shape), 16.0
    for _ in range(14):
        step /= 2
        tpr = tail.region(found + step, delta, copies)(fpr)
        chance = special.betainc(np.maximum(hits, 1), members - hits + 1, tpr) @ masses
        found += step * ((chance[..., None] <= significance) & (hits > 0))
    return found[..., 0]
