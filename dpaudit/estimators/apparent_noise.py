"""The noise multiplier that training appears to have, from how far canaries moved the model."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

UNKNOWN_RATE = (
    "An epsilon alone does not say how strong the canaries should be, so they can refute it but "
    "not support it. If the training is Poisson DP-SGD, add --sample-rate and --steps."
)
READS_HIGH = (
    "The apparent noise is well above the claim. If the real noise is not, something weakens the "
    "canaries, such as weight decay or unequal steps, and could hide a shortfall of that size."
)


@dataclass(frozen=True)
class ApparentNoise:
    """An estimate, from a `shift` that is inversely proportional to the noise.

    It reads high when steps are unequal or other randomness enters. So it can show too little
    noise, but cannot confirm enough.
    """

    unit: float
    """The shift that a noise multiplier of 1 would give."""
    shift: float
    """The canaries' measured effect, in deviations of the noise."""
    limits: Callable[[float], tuple[float, float]]
    """The shift's lower and upper limit, given the chance that each may be wrong."""

    @property
    def value(self) -> float | None:
        """None if the canaries left no trace."""
        return self.unit / self.shift if self.shift > 0 else None

    def interval(self, significance: float) -> tuple[float, float]:
        """An approximate interval that misses with probability `significance`."""
        low, high = self.limits(significance / 2)
        return self.unit / high, self.unit / low if low > 0 else math.inf

    def warnings(self, noise_multiplier: float) -> list[str]:
        """A warning if it reads so far above the claimed noise that a shortfall could hide."""
        return [READS_HIGH] if self.interval(0.05)[0] >= 1.25 * noise_multiplier else []

    def is_below(self, noise_multiplier: float, significance: float) -> bool:
        return self.limits(significance)[0] * noise_multiplier > self.unit


def of_canaries(scores: np.ndarray, member: np.ndarray, unit: float) -> ApparentNoise | None:
    """The estimate from gradient canaries with their own coins, if there are enough of them."""
    inside, outside = (scores[world & np.isfinite(scores)] for world in (member, ~member))
    if min(inside.size, outside.size) < 2:
        return None
    gap, spread = max(float(inside.mean() - outside.mean()), 0.0), float(outside.std(ddof=1))
    if spread == 0:
        return ApparentNoise(unit, math.inf, lambda _: (math.inf, math.inf)) if gap else None
    shift = gap / spread
    variance = inside.var(ddof=1) / spread**2 / inside.size + (1 + shift**2 / 2) / outside.size

    def limits(significance: float) -> tuple[float, float]:
        margin = -special.stdtrit(outside.size - 1, significance) * math.sqrt(variance)
        return shift - margin, shift + margin

    return ApparentNoise(unit, shift, limits)


def looks_subsampled(scores: np.ndarray, member: np.ndarray) -> bool:
    """Whether members' scores spread wider than the others', as when they join steps by chance."""
    inside, outside = (scores[world & np.isfinite(scores)] for world in (member, ~member))
    if min(inside.size, outside.size) < 2:
        return False
    error = math.sqrt(2 / inside.size + 2 / outside.size)
    return bool(inside.var() > outside.var() * math.exp(3 * error))
