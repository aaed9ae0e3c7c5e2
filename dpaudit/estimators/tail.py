"""The exact tail test, which gives the assumption-free bound on epsilon.

Put a threshold at the (k+1)-th highest of n non-member scores, and let j of the m members score
above it. The false-positive rate there is U ~ Beta(k+1, n-k). If the ROC lies under g, then j or
more members pass with probability at most P(V <= g(U)), with V ~ Beta(j, m-j+1) independent of U.
The ranks k are fixed in advance, and a Bonferroni correction covers them and both directions.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from dpaudit.estimators.ranks import TIE_RISK, Ranking, count_above, count_equal, rank_grid
from dpaudit.estimators.search import largest_rejected

RocBound = Callable[[np.ndarray], np.ndarray]
"""A trade-off curve as a function, from each FPR to the largest TPR that it allows."""

# The law of U is cut into cells at these tail probabilities. Each cell takes the value at
# its right end, where the integrand is largest, so the quadrature can only overstate a p-value.
_TAILS = special.ndtr(-np.concatenate([np.arange(-3, 0, 0.1), np.arange(0, 7.01, 0.025)]))
_MASSES = -np.diff(_TAILS, prepend=1.0)


@dataclass(frozen=True)
class TailCount:
    """The tail test's statistic at one threshold.

    `hits` of the `members` beat the score that `rank` of the `non_members` beat.
    """

    rank: int
    hits: int
    members: int
    non_members: int

    def probability(self, curve: RocBound) -> float:
        """An upper bound on the chance of at least this many hits, for any ROC under `curve`."""
        if self.hits <= 0:
            return 1.0
        tpr = curve(_cell_ends(self.rank, self.non_members))
        passed = special.betainc(self.hits, self.members - self.hits + 1, tpr)
        return float(_MASSES @ passed + _TAILS[-1])


@functools.lru_cache(maxsize=512)
def _cell_ends(rank: int, size: int) -> np.ndarray:
    return special.betainccinv(rank + 1, size - rank, _TAILS)


def ranks(non_members: int) -> list[int]:
    """The ranks at which the test puts its thresholds."""
    return rank_grid(non_members, 3)


def counts(ranking: Ranking) -> list[TailCount]:
    """The statistic at every rank of the grid, in both directions."""
    return [
        TailCount(rank, _hits(side, rank), *side.sizes)
        for side in (ranking, ranking.swapped)
        for rank in ranks(len(side.non_members))
    ]


def perfect_counts(sizes: tuple[int, int]) -> list[TailCount]:
    """The statistics of an attack that never errs."""
    return [
        TailCount(rank, members, members, non_members)
        for members, non_members in (sizes, sizes[::-1])
        for rank in ranks(non_members)
    ]


def _hits(ranking: Ranking, rank: int) -> int:
    cut = ranking.threshold(rank)
    hits = count_above(ranking.members, cut)
    tied = count_equal(ranking.members, cut)
    if tied == 0:
        return hits
    # Shuffling the tied scores would put a beta-binomial number of members above the cut.
    before = rank - count_above(ranking.non_members, cut)
    a = before + 1
    b = count_equal(ranking.non_members, cut) - before
    k = np.arange(tied + 1)
    log_mass = special.betaln(k + a, tied - k + b) - special.betaln(k + 1, tied - k + 1)
    return hits + int(np.searchsorted(np.cumsum(special.softmax(log_mass)), TIE_RISK))


def p_value(tails: list[TailCount], curve: RocBound) -> float:
    """The p-value of the claim that the ROC lies under the symmetric `curve`."""
    smallest = min(tail.probability(curve) for tail in tails)
    return min(1.0, smallest * len(tails) / (1 - TIE_RISK))


def region(epsilon: float | np.ndarray, delta: float, copies: int = 1) -> RocBound:
    """The trade-off curve of (epsilon, delta)-DP, for worlds that differ by `copies` records."""
    slope = np.exp(epsilon)

    def curve(u: np.ndarray) -> np.ndarray:
        for _ in range(copies):
            u = np.minimum(np.minimum(slope * u + delta, 1 - (1 - delta - u) / slope), 1)
        return u

    return curve


def epsilon_lower(
    tails: list[TailCount], delta: float, significance: float, copies: int = 1
) -> float:
    """A lower bound on epsilon at `delta`, wrong with probability at most `significance`."""
    corrected = significance * (1 - TIE_RISK) / len(tails)

    def probability(tail: TailCount, epsilon: float) -> float:
        return tail.probability(region(epsilon, delta, copies))

    best = 0.0
    # The likeliest winners go first, so that most of the others cost one evaluation.
    for tail in sorted(tails, key=lambda t: -t.hits / t.members * t.non_members / (t.rank + 8)):
        best = largest_rejected(functools.partial(probability, tail), corrected, lower_bound=best)
    return best
