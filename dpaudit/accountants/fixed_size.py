"""Lower bounds on the epsilon of DP-SGD with batches of one size, for an observer of every step.

Every other record pushes one way, and the audited one the other. A batch that holds its place is
then shifted by 2 clip norms if it is present, and by 1 if it is zeroed out. The test asks whether
the largest step exceeds a threshold, which gives epsilon >= log((P - delta) / Q) at each threshold.
"""

from collections.abc import Callable

import numpy as np
from scipy import special


def shuffled(noise: float, steps: int, rate: float, delta: float) -> float:
    """The bound for `steps` disjoint batches, each of which is the part `rate` of the records."""
    seen = min(1.0, steps * rate)

    def log_none(idle: np.ndarray, hit: np.ndarray) -> np.ndarray:
        return (steps - 1) * np.log1p(-idle) + np.log1p(-(1 - seen) * idle - seen * hit)

    return _largest(log_none, noise, delta)


def independent(noise: float, steps: int, rate: float, delta: float) -> float:
    """The bound for `steps` batches, each of which holds the record with probability `rate`."""
    return _largest(
        lambda idle, hit: steps * np.log1p(-(1 - rate) * idle - rate * hit), noise, delta
    )


def _largest(
    log_none: Callable[[np.ndarray, np.ndarray], np.ndarray], noise: float, delta: float
) -> float:
    """`log_none(idle, hit)` is the log chance that no step exceeds, from each kind of step's."""
    noise = max(noise, 0.05)  # More noise is post-processing, and keeps the tails in range.
    x = np.linspace(0, 2 / noise + 10, 20_001)
    with np.errstate(divide="ignore"):
        p, q = (-np.expm1(log_none(special.ndtr(-x), special.ndtr(k / noise - x))) for k in (2, 1))
    usable = (p > delta * (1 + 1e-6)) & (q > 0)
    return max(0.0, float(np.log((p[usable] - delta) / q[usable]).max(initial=0)) - 1e-6)
