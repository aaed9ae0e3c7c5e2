"""Upper confidence limits on a pair's whole privacy profile, one for each direction."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from dpaudit.accountants.certified.pairs import DominatingPair, log_largest_term
from dpaudit.core.profiles import gaussian_delta

_EPSILONS = np.append(0, np.geomspace(1e-3, 100, 280))
_STAKES = np.array([0.85, 0.55, 0.3, 0.15, 0.07, 0.02])[:, None]
_QUANTILES = np.array([0.002, 0.01, 0.05, 0.2, 0.5, 0.9, 0.999])


def tally(losses: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[5, epsilons]: sums over the draws whose loss is above each epsilon and not the next.

    They add up over draws, and give the sums of the terms and of their squares at every epsilon.
    """
    losses, weights = losses[losses > 0], weights[losses > 0]
    cells, inverse = np.searchsorted(_EPSILONS, losses) - 1, np.exp(-losses)
    parts = weights, weights * inverse, weights**2, weights**2 * inverse, (weights * inverse) ** 2
    return np.array([np.bincount(cells, part, len(_EPSILONS)) for part in parts])


def overhead(failure: float) -> float:
    """However few the hits, no limit is under this many of the largest term, over the draws."""
    return math.log(len(_EPSILONS) * len(_STAKES) / failure) / _STAKES.max()


@dataclass(frozen=True)
class Remove:
    """Limits on a grid of epsilons, by betting. Delta is convex in exp(epsilon) between them."""

    deltas: np.ndarray

    @classmethod
    def of(cls, pair: DominatingPair, tallies: np.ndarray, draws: int, failure: float) -> "Remove":
        w, w_over, square, square_over, both = tallies[:, ::-1].cumsum(axis=1)[:, ::-1]
        slope = np.exp(_EPSILONS)
        terms = (w - slope * w_over).clip(0)
        squares = (square - 2 * slope * square_over + slope**2 * both).clip(0)
        most = np.exp(log_largest_term(pair.power, pair.log_bound, _EPSILONS).clip(-100))
        surprise, excess = overhead(failure) * _STAKES.max(), -np.log1p(-_STAKES) - _STAKES
        limits = (terms + (surprise * most + excess * squares / most) / _STAKES) / draws
        return cls(np.minimum.accumulate(np.minimum(limits.min(axis=0), most)))

    def delta(self, epsilons: np.ndarray) -> np.ndarray:
        return np.interp(np.exp(np.minimum(epsilons, 200)), np.exp(_EPSILONS), self.deltas)


@dataclass(frozen=True)
class Add:
    """Gaussians whose lower tails, each below its `end`, are heavier than the loss's under Q.

    The loss is convex in the noise, so by Ehrhard's inequality the probit of its distribution
    function is concave. It therefore lies under the extension of any of its chords.
    """

    tails: list[tuple[float, float, float]]
    """Each one's end, mean and deviation."""

    @classmethod
    def of(cls, losses: np.ndarray, failure: float) -> "Add":
        size, each = len(losses), failure / (2 * len(_QUANTILES))
        ranks = np.ceil(_QUANTILES * size).astype(int)
        cuts, shapes = np.sort(losses)[ranks - 1], (ranks, size - ranks + 1)
        least = special.ndtri(special.betaincinv(*shapes, each))
        most = special.ndtri(special.betainccinv(*shapes, each))
        tails = []
        for i, j in itertools.combinations(range(len(cuts)), 2):
            if least[j] > most[i] and cuts[j] - cuts[i] > 1e-9:
                deviation = (cuts[j] - cuts[i]) / (least[j] - most[i])
                tails.append((cuts[i], cuts[i] - deviation * most[i], deviation))
        return cls(tails)

    def delta(self, epsilons: np.ndarray) -> np.ndarray:
        best = np.ones(len(epsilons))
        for end, mean, deviation in self.tails:
            reached = epsilons >= -end
            found = gaussian_delta(deviation, epsilons[reached] + mean + deviation**2 / 2)
            best[reached] = np.minimum(best[reached], found)
        return best
