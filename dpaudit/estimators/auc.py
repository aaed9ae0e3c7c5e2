"""The whole-curve test on the AUC, which gives the bound on the Gaussian-DP parameter mu.

Among all score laws whose ROC lies under g, the observed AUC is stochastically largest when the
ROC equals g. Its upper tail under that law is bounded here for any sample size, with no normal
approximation. docs/bounds.md has the argument.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from dpaudit.core.curves import TradeoffCurve
from dpaudit.estimators.ranks import TIE_RISK, Ranking
from dpaudit.estimators.search import PERFECT_MU, largest_rejected
from dpaudit.estimators.tail import TailCount

_GRID = 4096  # Points at which the law of the linear part is tabulated.
_CHUNK = 48
_FREQUENCIES = 960
_RAMP = ((np.arange(32) + 1) / 32) ** 0.25  # Right ends of the cells: see `_by_projection`.


def statistic(ranking: Ranking) -> float:
    """The AUC, less what breaking the ties at random could take from it (see `TIE_RISK`)."""
    below, tied = ranking.placements
    if not tied.any():
        return ranking.auc
    _, first, members = np.unique(ranking.members[tied > 0], return_index=True, return_counts=True)
    others = tied[tied > 0][first].astype(float)
    deviation = math.sqrt(np.sum(members * others * (members + others + 1)) / 12)
    # The toss is symmetric about the mid-rank, so Chebyshev's bound on one side is halved.
    cautious = max(tied.sum() / 2 - deviation / math.sqrt(2 * TIE_RISK), 0.0)
    return float(below.sum() + cautious) / math.prod(ranking.sizes)


@dataclass(frozen=True)
class _Placement:
    """The law of the share of the other world that one score wins against, less its mean.

    Under a polygon it is uniform on each of several intervals.
    """

    masses: np.ndarray
    centres: np.ndarray
    widths: np.ndarray

    @cached_property
    def variance(self) -> float:
        return float(self.masses @ (self.centres**2 + self.widths**2 / 12))

    def characteristic(self, frequencies: np.ndarray) -> np.ndarray:
        t = frequencies[:, None]
        return (np.exp(1j * t * self.centres) * np.sinc(t * self.widths / math.tau)) @ self.masses


@dataclass(frozen=True)
class AucLaw:
    """The law of the observed AUC when the ROC is `curve`."""

    curve: TradeoffCurve
    members: int
    non_members: int

    @cached_property
    def _placement(self) -> _Placement:
        # The curve is symmetric, so members and non-members share this law.
        fpr = self.curve.fpr
        tpr = self.curve.tpr
        return _Placement(np.diff(fpr), (tpr[1:] + tpr[:-1]) / 2 - self.curve.auc, np.diff(tpr))

    @property
    def deviation(self) -> float:
        """The standard deviation of the AUC's linear part."""
        return math.sqrt(self._placement.variance * (1 / self.members + 1 / self.non_members))

    def p_value(self, auc: float) -> float:
        """The p-value of a `statistic` this large, for the claim that the ROC is under `curve`."""
        if auc <= self.curve.auc or self.deviation == 0:
            return 1.0
        bound = min(self._by_projection(auc - self.curve.auc), self._by_corner(auc))
        return min(1.0, bound / (1 - TIE_RISK))

    def _by_corner(self, auc: float) -> float:
        """A bound on the AUC's upper tail that is sharp when hardly any pair is misordered.

        With at most D misordered pairs, at most D / (k+1) members are under the (k+1)-th highest
        non-member, and the tail test knows the chance of that.
        """
        misordered = math.floor((1 - auc) * self.members * self.non_members + 1e-6)
        rank = min(math.isqrt(misordered), self.non_members - 1)
        return min(
            TailCount(
                k, self.members - misordered // (k + 1), self.members, self.non_members
            ).probability(self.curve)
            for k in {0, rank, min(misordered, self.non_members - 1)}
        )

    def _by_projection(self, excess: float) -> float:
        """A bound on the chance that the AUC passes its mean by `excess`, by projection.

        Write AUC - mean = L + Q, with L the sum of independent placements and Q the rest.

        For any s > 0, 1{L + Q >= t} <= max(0, 1 - ((t - L)+ / s)^4) + (Q / s)^4. The mean of the
        first term is the mean of P(L >= t - s V^(1/4)) over a uniform V.
        """
        points, survival, error = self._linear_part(excess)
        moment = self._remainder_fourth_moment()
        slack = moment**0.25 * np.geomspace(1, 300, 60) + 1e-300
        linear = np.interp(excess - slack[:, None] * _RAMP, points, survival, left=1.0).mean(axis=1)
        return float(np.min(linear + (moment**0.25 / slack) ** 4)) + error

    def _linear_part(self, excess: float) -> tuple[np.ndarray, np.ndarray, float]:
        """P(L >= x) on a grid, by Fourier inversion, and an allowance for the inversion's error."""
        left, right = -10 * self.deviation, min(excess, 12 * self.deviation) + 8 * self.deviation
        period = right - left
        coefficients = np.zeros(_GRID // 2 + 1, dtype=complex)
        for start in range(1, _FREQUENCIES, _CHUNK):
            index = np.arange(start, start + _CHUNK)
            t = index * math.tau / period
            value = np.exp(-1j * t * left)
            for size in (self.members, self.non_members):
                value *= self._placement.characteristic(t / size) ** size
            coefficients[index] = np.conj(value) / (1j * t * period)
            if (unresolved := float(np.abs(value[-_CHUNK // 2 :]).max())) < 1e-10:
                break
        wave = np.fft.irfft(coefficients, _GRID) * _GRID
        share = np.arange(_GRID) / _GRID
        survival = np.clip(1 - share - (wave - wave[0]), 0, 1)
        # Mass left of the window wraps round to its right end, which only overstates the tail.
        # Mass right of it is lost, so Bernstein's bound on that mass is added back.
        largest = (1 - self.curve.auc) / min(self.members, self.non_members)
        escaped = math.exp(-(right**2) / (2 * (self.deviation**2 + largest * right / 3)))
        return left + share * period, survival, unresolved + escaped + 1e-12

    def _remainder_fourth_moment(self) -> float:
        """An upper bound on E[Q^4], where Q averages the doubly centred kernel h over all pairs.

        Only terms that use each of their scores at least twice survive. With v = E[h^2], one
        with four scores is at most v^2, one with three at most `row` v, and one with two at most
        4 v, because |h| <= 2.
        """
        mean = self.curve.auc
        m = self.members
        n = self.non_members
        variance = max(mean * (1 - mean) - 2 * self._placement.variance, 0.0)
        # Given one score, h is a centred 0-1 variable less a centred placement.
        row = (0.5 + math.sqrt(self._placement.variance)) ** 2
        total = 4 * variance + 3 * (m + n - 2) * row * variance
        total += 9 * (m - 1) * (n - 1) * variance**2
        return total / (m * n) ** 3


def mu_lower(ranking: Ranking, significance: float) -> float:
    """A lower bound on the Gaussian-DP mu, wrong with probability at most `significance`."""
    auc = statistic(ranking)
    if auc <= 0.5:
        return 0.0
    return largest_rejected(
        lambda mu: AucLaw(TradeoffCurve.from_mu(mu), *ranking.sizes).p_value(auc),
        significance,
        limit=PERFECT_MU,
    )


def measured(ranking: Ranking) -> float:
    """The separation of these scores, which is 0 if they point the wrong way. An estimate."""
    return separation(max(ranking.auc, 0.5))


def separation(auc: float) -> float:
    """The mu of the Gaussian pair that has this AUC. An estimate, not a bound."""
    return math.sqrt(2) * float(special.ndtri(auc))
