"""The bound from many canaries in each of many runs. It allows any dependence within a run.

Each run guesses "in" for its k highest scores and "out" for its k lowest. Summing the inequality of
differential privacy over its K canaries gives E[right] <= e^epsilon E[wrong] + K delta. That caps
the mean of a run's accuracy, and runs are independent, so the betting test applies.

A run may also make only its k guesses of "in", which halves both the guesses and K delta. That
suits sampling at a low rate, where a high score tells far more than a low one.
"""

import functools
from dataclasses import dataclass

import numpy as np
from scipy import special

from dpaudit.core.curves import TradeoffCurve
from dpaudit.estimators import betting
from dpaudit.estimators.search import largest_rejected

_AT_EACH_END = (1, 4, 16, 64, 256)
_MOST_AT_ONE_END = 16


def suits(runs: int, canaries: int) -> bool:
    """Whether a sample of these sizes does better by runs than pooled, on Gaussian scores."""
    return runs >= 50 and canaries >= 32 and runs * canaries >= 16_000


@dataclass(frozen=True)
class ByRun:
    canaries: int
    accuracies: dict[tuple[int, int], np.ndarray]
    """Every run's share of right guesses, for each k and each number of ends."""

    @classmethod
    def of(cls, scores: np.ndarray, member: np.ndarray, one_ended: bool = True) -> "ByRun":
        """From `scores` and `member` [runs, canaries]. One end needs coins known to be fair."""
        ascending, found = np.sort(scores, axis=1), {}
        for k in (k for k in _AT_EACH_END if 2 * k <= scores.shape[1]):
            top, bottom = ascending[:, [-k]], ascending[:, [k - 1]]
            right = _right(scores > top, scores == top, member, k)
            found[k, 2] = (right + _right(scores < bottom, scores == bottom, ~member, k)) / (2 * k)
            if one_ended and k <= _MOST_AT_ONE_END:
                found[k, 1] = right / k
        return cls(scores.shape[1], found)

    @property
    def perfect(self) -> "ByRun":
        return ByRun(self.canaries, {k: np.ones_like(a) for k, a in self.accuracies.items()})

    def epsilon_lower(self, delta: float, significance: float) -> float:
        """The best rule's bound, with a Bonferroni correction."""
        best, each = 0.0, significance / len(self.accuracies)
        for rule in self.accuracies:
            best = largest_rejected(functools.partial(self._p_value, rule, delta), each, best, 30.0)
        return best

    def _p_value(self, rule: tuple[int, int], delta: float, epsilon: float) -> float:
        most = 1 - (1 - self.canaries * delta / (2 * rule[0])) * float(special.expit(-epsilon))
        return betting.p_value(self.accuracies[rule], most) if most < 1 else 1.0

    def p_value(self, curve: TradeoffCurve) -> float:
        """The p-value of a whole trade-off curve g.

        By its concavity, the shares of canaries guessed rightly and wrongly have right <= g(wrong).
        """
        least = 1.0
        for (k, _), accuracies in self.accuracies.items():
            guessed = 2 * k / self.canaries
            most = 1 - np.interp(guessed, curve.fpr + curve.tpr, curve.fpr) / guessed
            least = min(least, betting.p_value(accuracies, most) if most < 1 else 1.0)
        return min(1.0, least * len(self.accuracies))


def _right(beyond: np.ndarray, tied: np.ndarray, is_right: np.ndarray, k: int) -> np.ndarray:
    """[runs]: the right guesses among k, on average over the ways to choose among the `tied`."""
    share = (k - beyond.sum(1)) / tied.sum(1)
    return (beyond & is_right).sum(1) + share * (tied & is_right).sum(1)
