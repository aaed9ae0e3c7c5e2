"""The test on the final weights of a script's gauge, given the canaries that each step really had.

In a window with the sum of squares S, no guesser gets a sign right more often than
Phi(sqrt(S / M)). By Hoeffding's theorem on unequal trials, one binomial with the windows' mean
chance then bounds the upper tail of their total.
"""

import math

import numpy as np
from scipy import special

from dpaudit.checks.scripts import log
from dpaudit.checks.scripts.noise import Noise
from dpaudit.verdicts import premises
from dpaudit.verdicts.evidence import Premise

_SURE = 8  # A gauge that should be this many deviations above chance has to be seen.


class GaugeReading:
    def __init__(self, training: log.Training, significance: float) -> None:
        self.training, self.significance = training, significance
        size = training.gauge_weights
        self.shifts = np.sqrt([window.squares / size for window in training.windows])
        self.total = size * len(training.windows)
        self.agreeing = sum(window.agreeing for window in training.windows)
        self.chance = self._chance(1 + training.rounding)

    def _chance(self, strength: float) -> float:
        return float(special.ndtr(strength * self.shifts).mean()) if self.total else 1.0

    def _tail(self, agreeing: int) -> float:
        if agreeing < self.total * self.chance + 1:
            return 1.0
        return float(special.bdtrc(agreeing - 1, self.total, self.chance))

    @property
    def p_value(self) -> float:
        return self._tail(self.agreeing)

    def premise(self, explained: bool) -> Premise:
        """The reading, with no cause of its own if another inspection has `explained` it."""
        counts = np.arange(math.ceil(self.total * self.chance), self.total + 1)
        refuting = special.bdtrc(counts - 1, self.total, self.chance) <= self.significance
        allowed = int(counts[~refuting].max(initial=counts[0]))
        cause = None
        if self.p_value <= self.significance:
            cause = "The final weights follow the canaries more closely than the noise allows, so "
            cause += "something undoes or bypasses the noise after it is added."
            cause = "" if explained else cause
        claimed = f"at most {allowed:,} on their own side"
        return premises.inspected("gauge", claimed, f"{self.agreeing:,} of {self.total:,}", cause)

    def fault(self, noise: Noise) -> str | None:
        """Why the gauge cannot be trusted to have worked, if it cannot."""
        if not any(step.bound for step in self.training.steps):
            return "no canary reached the clipping"
        error = 0.5 / math.sqrt(self.total)
        expected = self._chance(1 / max(1.0, noise.ratio_limits(0.5)[1])) - 0.5
        if expected > _SURE * error and self.agreeing / self.total - 0.5 < 3 * error:
            return "the canaries left no trace in the final weights"
        return None
