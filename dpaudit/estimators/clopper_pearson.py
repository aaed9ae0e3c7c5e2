"""The classical bound: a Clopper-Pearson limit on each error rate."""

import math
from dataclasses import dataclass

from scipy import special

from dpaudit.estimators.ranks import Ranking, count_above, rank_grid


def upper_limit(errors: int, trials: int, significance: float) -> float:
    """The Clopper-Pearson upper limit on a rate, wrong with probability at most `significance`."""
    if errors >= trials:
        return 1.0
    return float(special.betainccinv(errors + 1, trials - errors, significance))


def epsilon_from_rates(fpr: float, fnr: float, delta: float) -> float:
    """The least epsilon at which (epsilon, delta)-DP allows an attack with these error rates."""
    ratios = [(1 - delta - a) / b for a, b in ((fpr, fnr), (fnr, fpr))]
    return math.log(max(1.0, *ratios))


@dataclass(frozen=True)
class ClopperPearson:
    """The bound and the attack behind it, which guesses "member" by `rule` and `threshold`."""

    epsilon: float
    threshold: float | None
    rule: str
    true_positives: int
    false_negatives: int
    false_positives: int
    true_negatives: int
    tpr: float
    fpr: float
    tpr_lower: float
    fpr_upper: float
    thresholds_paid_for: int
    """How many thresholds the Bonferroni correction covers."""


def from_scores(ranking: Ranking, delta: float, significance: float) -> ClopperPearson:
    """The best bound of K thresholds, each with both limits at `significance` / 2K (Bonferroni).

    Each threshold is an order statistic of one world at a rank fixed in advance. The rate beyond
    it is bounded through that rank, and the other world's count is binomial given the threshold.
    """
    members, non_members = ranking.sizes
    if not members or not non_members:
        return from_counts(0, 0, ranking.sizes, delta, significance)
    ranks = [rank_grid(size, 1.5) for size in (non_members, members)]
    tried = len(ranks[0]) + len(ranks[1])
    candidates = []  # (threshold, rule, errors seen, errors that the limits are taken at)
    for rank in ranks[0]:
        cut = ranking.threshold(rank)
        missed = members - count_above(ranking.members, cut)
        seen = count_above(ranking.non_members, cut), missed
        candidates.append((cut, "score > threshold", seen, (rank, missed)))
    swapped = ranking.swapped
    for rank in ranks[1]:
        cut = swapped.threshold(rank)
        accused = non_members - count_above(swapped.members, cut)
        seen = accused, count_above(swapped.non_members, cut)
        candidates.append((-cut, "score >= threshold", seen, (accused, rank)))
    bounds = [
        _bound(cut, rule, seen, limited_at, ranking.sizes, delta, significance, tried)
        for cut, rule, seen, limited_at in candidates
    ]
    return max(bounds, key=lambda bound: (bound.epsilon, bound.tpr_lower - bound.fpr_upper))


def from_counts(
    false_positives: int,
    false_negatives: int,
    sizes: tuple[int, int],
    delta: float,
    significance: float,
) -> ClopperPearson:
    """The bound at one threshold, which must have been fixed before the scores were seen."""
    errors = false_positives, false_negatives
    return _bound(None, "fixed in advance", errors, errors, sizes, delta, significance, 1)


def _bound(
    threshold: float | None,
    rule: str,
    seen: tuple[int, int],
    limited_at: tuple[int, int],
    sizes: tuple[int, int],
    delta: float,
    significance: float,
    tried: int,
) -> ClopperPearson:
    false_positives, false_negatives = seen
    members, non_members = sizes
    fpr = upper_limit(limited_at[0], non_members, significance / (2 * tried))
    fnr = upper_limit(limited_at[1], members, significance / (2 * tried))
    return ClopperPearson(
        epsilon=epsilon_from_rates(fpr, fnr, delta),
        threshold=threshold,
        rule=rule,
        true_positives=members - false_negatives,
        false_negatives=false_negatives,
        false_positives=false_positives,
        true_negatives=non_members - false_positives,
        tpr=(members - false_negatives) / max(members, 1),
        fpr=false_positives / max(non_members, 1),
        tpr_lower=1 - fnr,
        fpr_upper=fpr,
        thresholds_paid_for=tried,
    )
