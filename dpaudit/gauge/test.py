"""A gauge's reading, as a test of a claim."""

import math
from dataclasses import dataclass, replace

from dpaudit.gauge.reading import Reading
from dpaudit.results.schema import GaugeSummary
from dpaudit.verdicts import metrics
from dpaudit.verdicts.claim import Claim, Levels
from dpaudit.verdicts.tests import Power, Test

PRUNED = (
    "Many of the gauge's weights are exactly zero or not finite, as after pruning or quantising, "
    "which hides how far they moved. Audit the weights from before that."
)
READS_LOW = (
    "Either the noise is too small, or the training shares the clip norm unequally among weights, "
    "as masking does. Paired runs of the script tell which: dpaudit check SCRIPT.py."
)


@dataclass(frozen=True, eq=False)
class GaugeTest(Test):
    """It tests a claim of DP-SGD's parameters, and bounds no epsilon."""

    reading: Reading
    most_runs: int = 0
    """The runs that it pools if the first ones leave it undecided, should it take more."""
    steps_seen: int | None = None

    @property
    def runs(self) -> int:
        return self.reading.gauge.runs

    def _own_p_value(self, claim: Claim) -> float:
        if not claim.schedule:
            return 1.0
        return self.reading.gauge.p_value(self.reading.winnings, claim.schedule)

    def power(self, claim: Claim, levels: Levels) -> Power:
        if not claim.schedule or self.reading.is_pruned:
            return Power(0.0, 0.0)
        gauge = replace(self.reading.gauge, runs=max(self.runs, self.most_runs))
        needed = gauge.detectable_shift(claim.schedule, self.weight * levels.false_alarm)
        return Power.of(self.reading.expected(claim.schedule), self.reading.shift, needed)

    def figures(self, levels: Levels) -> metrics.Figures:
        return metrics.Figures(models=self.runs)

    def summary(self, claim: Claim | None, false_alarm: float) -> GaugeSummary:
        gauge, allowed = self.reading.gauge, math.inf
        if claim and claim.schedule:
            allowed = gauge.allowed(claim.schedule, self.weight * false_alarm)
        return GaugeSummary(
            records=gauge.records,
            weights=gauge.weights,
            runs=gauge.runs,
            agreeing=self.reading.agreeing,
            winnings=self.reading.winnings,
            winnings_allowed=allowed if math.isfinite(allowed) else None,
            steps_seen=self.steps_seen,
        )
