"""Bare counts of an attack's guesses at one threshold, which was fixed in advance."""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from dpaudit.core.curves import TradeoffCurve
from dpaudit.core.profiles import bisect
from dpaudit.estimators import claims, clopper_pearson
from dpaudit.estimators.clopper_pearson import ClopperPearson
from dpaudit.estimators.ranks import Ranking
from dpaudit.estimators.search import least_detected


@dataclass(frozen=True)
class Counts:
    """A `Sample` in which every bound comes from the two Clopper-Pearson limits."""

    true_positives: int
    false_negatives: int
    false_positives: int
    true_negatives: int

    @property
    def sizes(self) -> tuple[int, int]:
        return (
            self.true_positives + self.false_negatives,
            self.false_positives + self.true_negatives,
        )

    @property
    def runs(self) -> int:
        return sum(self.sizes)

    @cached_property
    def ranking(self) -> Ranking:
        """The guesses as scores of 0 and 1."""
        members = np.repeat([0.0, 1.0], [self.false_negatives, self.true_positives])
        return Ranking(members, np.repeat([0.0, 1.0], [self.true_negatives, self.false_positives]))

    def classical(self, delta: float, significance: float) -> ClopperPearson:
        return clopper_pearson.from_counts(
            self.false_positives, self.false_negatives, self.sizes, delta, significance
        )

    def epsilon_lower(self, delta: float, significance: float) -> float:
        return self.classical(delta, significance).epsilon

    def _with(self, fnr: float, fpr: float) -> "Counts":
        """Counts of the same sizes with these error rates."""
        members, non_members = self.sizes
        missed = round(fnr * self.sizes[0])
        accused = round(fpr * non_members)
        return dataclasses.replace(
            self,
            true_positives=members - missed,
            false_negatives=missed,
            false_positives=accused,
            true_negatives=non_members - accused,
        )

    def unlucky(self, fnr: float, fpr: float) -> "Counts":
        """The 20th percentile of the counts of an attack with these true error rates."""
        rates = (
            p + claims.MARGIN * math.sqrt(p * (1 - p) / (2 * n))
            for p, n in zip((fnr, fpr), self.sizes, strict=True)
        )
        return self._with(*(min(rate, 1.0) for rate in rates))

    def epsilon_ceiling(self, delta: float, significance: float) -> float:
        return self._with(0, 0).epsilon_lower(delta, significance)

    def mu_lower(self, significance: float) -> float:
        bound = self.classical(0, significance)
        return max(0.0, float(special.ndtri(bound.tpr_lower) - special.ndtri(bound.fpr_upper)))

    def tested(self, curve: TradeoffCurve) -> TradeoffCurve:
        return curve

    def refutes(self, curve: TradeoffCurve, significance: float) -> bool:
        bound = self.classical(0, min(significance, 1))
        return bool(bound.tpr_lower > curve(np.array(bound.fpr_upper)))

    def p_value(self, curve: TradeoffCurve) -> float:
        if not self.refutes(curve, 1.0):
            return 1.0
        return min(
            1.0,
            bisect(
                lambda significance: significance > 1e-100 and self.refutes(curve, significance),
                precision=1e-3,
            ),
        )

    def detectable_separation(self, curve: TradeoffCurve, significance: float) -> float:
        """The least detectable mu at this threshold, and so at the observed false-positive rate."""
        fpr = (self.false_positives + 0.5) / (self.sizes[1] + 1)

        def detects(mu: float) -> bool:
            fnr = float(special.ndtr(-special.ndtri(fpr) - mu))
            return self.unlucky(fnr, fpr).refutes(curve, significance)

        return least_detected(detects, 2e-3)
