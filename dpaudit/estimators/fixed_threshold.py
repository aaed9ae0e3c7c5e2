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
    """The counts at `threshold` and the rank tests each get half of the level.

    Where one point of the ROC is tight and the rest is not, the counts see what the AUC dilutes.
    """

    threshold: float = 0.0

    @cached_property
    def counts(self) -> Counts:
        (members, non_members), ranking = self.ranking.sizes, self.ranking
        hits, alarms = (
            int(count_above(scores, self.threshold))
            for scores in (ranking.members, ranking.non_members)
        )
        return Counts(hits, members - hits, alarms, non_members - alarms)

    def mu_lower(self, level: float) -> float:
        return max(super().mu_lower(level / 2), self.counts.mu_lower(level / 2))

    def classical(self, delta: float, level: float) -> ClopperPearson:
        bound = self.counts.classical(delta, level)
        return dataclasses.replace(bound, threshold=self.threshold, rule="score > threshold")

    def p_value(self, curve: TradeoffCurve) -> float:
        return min(1.0, 2 * super().p_value(curve), 2 * self.counts.p_value(curve))

    def detectable_separation(self, curve: TradeoffCurve, level: float) -> float:
        return super().detectable_separation(curve, level / 2)

    def refutable(self, curve: TradeoffCurve, level: float) -> bool:
        return super().refutable(curve, level / 2) or self.counts.refutable(curve, level / 2)
