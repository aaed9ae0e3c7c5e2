"""Independent runs whose attack named its threshold before any of them was trained."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

from dpaudit.core.curves import TradeoffCurve
from dpaudit.estimators.clopper_pearson import ClopperPearson
from dpaudit.estimators.counts import Counts
from dpaudit.estimators.ranks import count_above
from dpaudit.estimators.samples import IndependentRuns


@dataclass(frozen=True)
class FixedThreshold(IndependentRuns):
    """A `Sample` tested by its counts at `threshold` and by its ranks, with equal weights.

    Where one point of the ROC is tight and the rest is not, the counts see what the AUC dilutes.
    """

    threshold: float = 0.0

    @cached_property
    def counts(self) -> Counts:
        members, non_members = self.ranking.sizes
        ranking = self.ranking
        hits, alarms = (
            int(count_above(scores, self.threshold))
            for scores in (ranking.members, ranking.non_members)
        )
        return Counts(hits, members - hits, alarms, non_members - alarms)

    def mu_lower(self, significance: float) -> float:
        return max(super().mu_lower(significance / 2), self.counts.mu_lower(significance / 2))

    def classical(self, delta: float, significance: float) -> ClopperPearson:
        bound = self.counts.classical(delta, significance)
        return dataclasses.replace(bound, threshold=self.threshold, rule="score > threshold")

    def p_value(self, curve: TradeoffCurve) -> float:
        return min(1.0, 2 * super().p_value(curve), 2 * self.counts.p_value(curve))

    def detectable_separation(self, curve: TradeoffCurve, significance: float) -> float:
        return super().detectable_separation(curve, significance / 2)
