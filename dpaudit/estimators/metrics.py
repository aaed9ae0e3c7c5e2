"""The usual metrics of membership inference, with intervals, and the Bayesian bound."""

import math

import numpy as np
from scipy import special

from dpaudit.estimators.clopper_pearson import ClopperPearson, upper_limit
from dpaudit.estimators.ranks import Ranking, count_above

Interval = tuple[float, float, float]
"""An estimate, and the ends of an interval that misses with probability `significance`."""


def auc(ranking: Ranking, significance: float) -> Interval:
    """The AUC, with DeLong's interval on the logit scale, or Hoeffding's where that one fails."""
    area = ranking.auc
    members, non_members = ranking.sizes
    variance = sum(
        np.var((side.placements[0] + side.placements[1] / 2) / len(side.non_members))
        / len(side.members)
        for side in (ranking, ranking.swapped)
    )
    if min(members, non_members) * min(area, 1 - area) < 5 or variance == 0:
        margin = math.sqrt(math.log(2 / significance) / (2 * min(members, non_members)))
        return area, max(0.0, area - margin), min(1.0, area + margin)
    margin = -special.ndtri(significance / 2) * math.sqrt(variance) / (area * (1 - area))
    low, high = special.expit(special.logit(area) + np.array([-margin, margin]))
    return area, low, high


def advantage(ranking: Ranking, significance: float) -> Interval:
    """The largest TPR - FPR. The Dvoretzky-Kiefer-Wolfowitz band covers every threshold at once."""
    members, non_members = ranking.sizes
    best = max(
        0.0, float(np.max(ranking.placements[0] / non_members - np.arange(members) / members))
    )
    margin = sum(math.sqrt(math.log(4 / significance) / (2 * size)) for size in ranking.sizes)
    return best, max(0.0, best - margin), min(1.0, best + margin)


def tpr_at(fpr: float, ranking: Ranking, significance: float) -> Interval:
    """The TPR at `fpr`, with an exact interval.

    Its ends are the limits at two thresholds whose true FPRs lie on either side of `fpr`.
    """
    members, non_members = ranking.sizes
    expected = fpr * non_members
    ranks = np.arange(min(non_members, int(expected + 10 * math.sqrt(expected) + 20)))
    at_most = special.bdtr(ranks, non_members, fpr)  # That the threshold at each rank has more FPR.
    strict = ranks[at_most <= significance / 4]
    loose = ranks[at_most >= 1 - significance / 4]
    low, high = 0.0, 1.0
    if len(strict):
        missed = members - count_above(ranking.members, ranking.threshold(strict[-1]))
        low = 1 - upper_limit(missed, members, significance / 4)
    if len(loose):
        reached = members - int(np.searchsorted(ranking.members, ranking.threshold(loose[0])))
        high = upper_limit(reached, members, significance / 4)
    return count_above(ranking.members, ranking.threshold(int(expected))) / members, low, high


def bayesian_epsilon(counts: ClopperPearson, delta: float, significance: float) -> float:
    """The credible bound of Zanella-Beguelin et al., under Jeffreys' priors on both error rates.

    It has no guaranteed coverage, and is not corrected for the choice of the threshold.
    """
    quantiles = (np.arange(600) + 0.5) / 600
    fpr = special.betaincinv(counts.false_positives + 0.5, counts.true_negatives + 0.5, quantiles)[
        :, None
    ]
    fnr = special.betaincinv(counts.false_negatives + 0.5, counts.true_positives + 0.5, quantiles)
    pairs = (fpr, fnr), (fnr, fpr), (1 - fpr, 1 - fnr), (1 - fnr, 1 - fpr)
    with np.errstate(divide="ignore"):
        ratios = np.max([(1 - delta - a) / b for a, b in pairs], axis=0)
    return math.log(max(1.0, np.quantile(ratios, significance, method="lower")))
