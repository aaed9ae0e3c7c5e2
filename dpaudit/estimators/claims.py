"""The test of a claim's whole trade-off curve (f-DP), and its power."""

import math

import numpy as np
from scipy import special

from dpaudit.core.curves import TradeoffCurve
from dpaudit.core.profiles import bisect
from dpaudit.estimators import auc, tail
from dpaudit.estimators.ranks import Ranking
from dpaudit.estimators.search import least_detected

POWER = 0.8
MARGIN = float(special.ndtri(POWER))
_MOST_MODELS = 10**9


def p_value(ranking: Ranking, curve: TradeoffCurve) -> float:
    """The p-value of the claim that the ROC lies under `curve`.

    The AUC sees too little noise and the tails see rare, large leaks. They are combined by
    Bonferroni, with equal weights.
    """
    law = auc.AucLaw(curve, *ranking.sizes)
    return _combined(law, auc.statistic(ranking), tail.counts(ranking))


def _combined(law: auc.AucLaw, area: float, tails: list[tail.TailCount]) -> float:
    return min(1.0, 2 * law.p_value(area), 2 * tail.p_value(tails, law.curve))


def detects(mu: float, curve: TradeoffCurve, sizes: tuple[int, int], significance: float) -> bool:
    """Estimate whether Gaussian scores `mu` apart would refute `curve` with 80% power.

    They would if the test rejects each statistic's 20th percentile, found here by the normal
    approximation.
    """
    truth = auc.AucLaw(TradeoffCurve.from_mu(mu), *sizes)
    area = truth.curve.auc - MARGIN * truth.deviation
    return _combined(auc.AucLaw(curve, *sizes), area, unlucky_tails(mu, sizes)) <= significance


def unlucky_tails(mu: float, sizes: tuple[int, int]) -> list[tail.TailCount]:
    """The 20th percentile of each tail statistic, for Gaussian scores `mu` apart."""
    return [_unlucky(mu, count) for count in tail.perfect_counts(sizes)]


def _unlucky(mu: float, count: tail.TailCount) -> tail.TailCount:
    rank = count.rank
    members = count.members
    non_members = count.non_members
    fpr = special.betaincinv(rank + 1, non_members - rank, np.array([0.5, 1 - POWER]))
    typical, low = special.ndtr(special.ndtri(fpr) + mu)
    shortfall = math.hypot(typical - low, MARGIN * math.sqrt(typical * (1 - typical) / members))
    return tail.TailCount(rank, round(members * (typical - shortfall)), members, non_members)


def detectable_separation(
    curve: TradeoffCurve, sizes: tuple[int, int], significance: float
) -> float:
    """The least mu that `detects` accepts: infinite if not even a perfect attack is enough."""
    return least_detected(lambda mu: detects(mu, curve, sizes, significance), 2e-3)


def models_needed(mu: float, curve: TradeoffCurve, significance: float) -> int | None:
    """The models that refute `curve` with 80% power from Gaussian scores `mu` apart, if any do."""

    def enough(models: float) -> bool:
        side = math.ceil(min(models, _MOST_MODELS) / 2)
        return side > 1 and detects(mu, curve, (side, side), significance)

    return 2 * math.ceil(bisect(enough, 64.0, 0.01) / 2) if enough(_MOST_MODELS) else None
