"""Bounds from many canaries in one model, each included by its own fair coin.

Their scores may depend on one another in any way. An attack guesses the membership of some of
the canaries and abstains on the rest, and the bounds follow from how many guesses are right.
"""

import functools
import math
import statistics
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from dpaudit.core.curves import TradeoffCurve
from dpaudit.core.errors import AuditError
from dpaudit.core.profiles import bisect
from dpaudit.estimators.claims import MARGIN
from dpaudit.estimators.ranks import TIE_RISK
from dpaudit.estimators.search import PERFECT_MU, largest_rejected, least_detected

_NORMAL = statistics.NormalDist()
_SHARES = (1, 0.4, 0.15, 0.05, 0.015, 0.004)
_FEWEST_GUESSES = 10


@dataclass(frozen=True)
class Guesses:
    """The outcome of one rule: of `canaries`, it guessed on `made`, and was right on `correct`."""

    canaries: int
    made: int
    correct: int

    @property
    def perfect(self) -> "Guesses":
        """The same guesses, had all been right."""
        return Guesses(self.canaries, self.made, self.made)

    def unlucky(self, mu: float, repeats: int = 1) -> "Guesses":
        """Their 20th percentile on Gaussian scores `mu` apart, averaged over `repeats` samples."""
        accuracy = unlucky_accuracy(self.made / self.canaries, self.made * repeats, mu)
        return Guesses(self.canaries, self.made, round(self.made * accuracy))


def require_fair_coins(member: np.ndarray) -> None:
    """Raise if the numbers of members and non-members are too unequal for fair coins."""
    size = member.size
    fewer = min(int(member.sum()), int((~member).sum()))
    if fewer == 0 or 2 * special.bdtr(fewer, size, 0.5) < 1e-6:
        raise AuditError(
            f"{member.sum():,} of {size:,} canaries are members, which fair coins would not give. "
            "One-run bounds are false for such a split: guessing the larger side looks like "
            "leakage. Choose each canary's membership by a fair coin before training."
        )


def rules(canaries: int, one_ended: bool = True) -> list[tuple[int, int]]:
    """The guessing rules, which are fixed in advance.

    Each says how many of the highest scores to guess "in", and how many of the lowest "out".
    The `one_ended` rules need coins that are known to be fair: they read any imbalance as leakage.
    """
    halves = [int(share * canaries) // 2 for share in _SHARES]
    halves = [half for half in halves if 2 * half >= _FEWEST_GUESSES] or halves[:1]
    both_ends = [(half, half) for half in halves]
    return both_ends + [(half, 0) for half in halves[1:]] if one_ended else both_ends


def guesses(scores: np.ndarray, member: np.ndarray, chosen: list[tuple[int, int]]) -> list[Guesses]:
    """The outcome of each rule. Tests on them must be corrected for ties: see `TIE_RISK`."""
    order = np.argsort(scores, axis=None)
    ascending = scores.ravel()[order]
    is_member = member.ravel()[order]
    lowest = _End(ascending, ~is_member)
    highest = _End(-ascending[::-1], is_member[::-1])
    return [
        Guesses(len(order), top + bottom, highest.correct(top) + lowest.correct(bottom))
        for top, bottom in chosen
    ]


@dataclass(frozen=True)
class _End:
    """The scores from one end of their order, the most confident guess first."""

    ascending: np.ndarray
    right: np.ndarray
    """Whether guessing each score, in that order, would be right."""

    def correct(self, made: int) -> int:
        """How many of the first `made` guesses are right.

        Scores tied at the cut add a count that guessing among them at random would very likely
        reach.
        """
        if made == 0:
            return 0
        cut = self.ascending[made - 1]
        first, last = (
            int(np.searchsorted(self.ascending, cut)),
            int(np.searchsorted(self.ascending, cut, "right")),
        )
        sure = int(self.right[:first].sum())
        tied = int(self.right[first:last].sum())
        if last == made:
            return sure + tied
        from scipy import stats

        return sure + int(stats.hypergeom.ppf(TIE_RISK / 2, last - first, tied, made - first))


def steinke_p_value(found: Guesses, epsilon: float, delta: float) -> float:
    """The p-value of (epsilon, delta)-DP, by Steinke, Nasr and Jagielski (arXiv 2305.08846).

    It assumes nothing but the fair coins.

    With W ~ Binomial(made, e^eps / (1 + e^eps)) and v correct guesses, the p-value is
    P(W >= v) + 2 canaries delta max_i P(v - i <= W < v) / i.
    """
    rate = float(special.expit(epsilon))
    made = found.made
    correct = found.correct
    if correct <= made * rate:
        return 1.0
    reach = correct - made * rate + 8 * math.sqrt(made * rate * (1 - rate)) + 8
    counts = np.arange(correct - 1, max(correct - reach, 0) - 1, -1).astype(int)
    log_mass = counts * math.log(rate) + special.xlog1py(made - counts, -rate)
    mass = np.exp(log_mass - special.betaln(counts + 1, made - counts + 1) - math.log(made + 1))
    # Past `reach` the window gains next to no mass, so its mean only falls.
    densest = np.max(np.cumsum(mass) / np.arange(1, len(mass) + 1))
    return min(1.0, special.bdtrc(correct - 1, made, rate) + 2 * found.canaries * delta * densest)


def steinke(found: list[Guesses], delta: float, significance: float) -> float:
    """The lower bound on epsilon from the best of `found`, with a Bonferroni correction."""
    return _best(found, lambda one, eps: steinke_p_value(one, eps, delta), significance, limit=30.0)


def _best(
    found: list[Guesses], p: Callable[[Guesses, float], float], significance: float, limit: float
) -> float:
    best = 0.0
    for one in found:
        best = largest_rejected(functools.partial(p, one), significance / len(found), best, limit)
    return best


def _rejects(found: Guesses, least_fpr: Callable[[float], float], significance: float) -> bool:
    """Whether the f-DP test of Mahloujifar, Melis and Chaudhuri (arXiv 2410.22235) rejects.

    `least_fpr` maps a true-positive rate to the least false-positive rate that the curve allows.
    """
    canaries = found.canaries
    made = found.made
    correct = found.correct
    right, wrong = significance * correct / canaries, significance * (made - correct) / canaries
    for i in range(correct - 1, -1, -1):
        gain = least_fpr(right) - wrong
        if gain <= 1e-13 * wrong:
            break
        right, wrong = min(1.0, right + gain * i / (made - i)), wrong + gain
        if right + wrong > made / canaries:
            return True
    return False


def mahloujifar(found: list[Guesses], significance: float) -> float:
    """The lower bound on Gaussian-DP mu from the best of `found`, with a Bonferroni correction."""

    def p(one: Guesses, mu: float) -> float:
        def least_fpr(tpr: float) -> float:
            return _NORMAL.cdf(_NORMAL.inv_cdf(tpr) - mu) if tpr < 1 else 1.0

        return 0.0 if _rejects(one, least_fpr, significance / len(found)) else 1.0

    return _best(found, p, significance, limit=PERFECT_MU)


def curve_p_value(found: Guesses, curve: TradeoffCurve) -> float:
    """The p-value of `curve` under Mahloujifar et al.'s test, to within 10% and rounded up."""
    fprs, tprs = curve.fpr.tolist(), curve.tpr.tolist()

    def least_fpr(tpr: float) -> float:
        if (i := bisect_left(tprs, tpr)) == 0:
            return 0.0
        return fprs[i - 1] + (fprs[i] - fprs[i - 1]) * (tpr - tprs[i - 1]) / (tprs[i] - tprs[i - 1])

    low, high = 1e-12, 0.9
    if not _rejects(found, least_fpr, high):
        return 1.0
    while high > 1.1 * low:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if _rejects(found, least_fpr, middle) else (middle, high)
    return high


def gaussian_error(share: np.ndarray, mu: float) -> np.ndarray:
    """The error rate of the best guesser on the most confident `share` of Gaussian channels."""
    low, high = np.zeros_like(share), np.full_like(share, mu / 2 + 10)
    for _ in range(45):
        cut = (low + high) / 2
        wide = special.ndtr(mu / 2 - cut) + special.ndtr(-mu / 2 - cut) > share
        low, high = np.where(wide, cut, low), np.where(wide, high, cut)
    return np.minimum(special.ndtr(-mu / 2 - high) / share, 0.5)


def unlucky_accuracy(share: float, count: int, mu: float) -> float:
    """The 20th percentile of the accuracy of `count` such guesses."""
    error = float(gaussian_error(np.array(share), mu))
    return 1 - error - MARGIN * math.sqrt(error * (1 - error) / count)


def separation(found: Guesses) -> float:
    """Estimate the mu of the Gaussian channels on which the best guesser would do as well."""
    error = max(found.made - found.correct, 0.5) / found.made
    if error >= 0.5:
        return 0.0
    share = np.array(found.made / found.canaries)
    return bisect(lambda mu: float(gaussian_error(share, mu)) <= error, precision=1e-3)


def detectable_separation(found: Guesses, curve: TradeoffCurve, significance: float) -> float:
    """Estimate the least mu at which this many guesses would refute `curve` with 80% power."""

    def detects(mu: float) -> bool:
        return curve_p_value(found.unlucky(mu), curve) <= significance

    return least_detected(detects, 0.01)


def xiang(found: list[Guesses], significance: float) -> float:
    """The mu of Xiang et al. (arXiv 2509.08704), from rules that guess at both ends.

    It is a bound only if the canaries pass through independent Gaussian channels.
    """
    nodes, weights = special.roots_hermitenorm(41)
    nodes = np.clip(nodes, -8, 8)
    weights = weights / weights.sum()

    def p(one: Guesses, mu: float) -> float:
        shares = np.ones(len(nodes))
        if one.made < one.canaries:
            shares = special.betaincinv(one.made + 1, one.canaries - one.made, special.ndtr(nodes))
        return float(
            weights @ special.bdtr(one.made - one.correct, one.made, gaussian_error(shares, mu))
        )

    return _best(found, p, significance, limit=PERFECT_MU)


def cosine_estimate(seen: np.ndarray, unseen: np.ndarray) -> float:
    """Estimate mu from canaries' cosines with the model, after Andrew et al. (arXiv 2302.03098).

    Both worlds are fitted by Gaussians with the unseen canaries' variance. It is not a bound.
    """
    gap = max(float(seen.mean() - unseen.mean()), 0.0)
    spread = float(unseen.std())
    return gap / spread if spread else (math.inf if gap else 0.0)
