"""Turning a family of tests into a lower confidence bound."""

import math
from collections.abc import Callable

from scipy import optimize

from dpaudit.core.profiles import bisect

PERFECT_MU = 16.0
"""A separation at which an attack no longer errs in any sample."""
_TOLERANCE = 1e-6


def least_detected(detects: Callable[[float], bool], precision: float) -> float:
    """The least mu that `detects` accepts: infinite if not even a perfect attack is enough."""
    return bisect(detects, precision=precision) if detects(PERFECT_MU) else math.inf


def largest_rejected(
    p_value: Callable[[float], float],
    significance: float,
    lower_bound: float = 0.0,
    limit: float = 64.0,
) -> float:
    """The largest parameter whose null hypothesis is rejected, searching up from `lower_bound`.

    If the null at `lower_bound` is not rejected, that is returned.

    The nulls must be nested, growing with the parameter, so that rejecting one rejects all below
    it. The value returned has itself been rejected: the root is approached from below.
    """
    best = lower_bound

    def excess(parameter: float) -> float:
        nonlocal best
        p = p_value(parameter)
        if p <= significance:
            best = max(best, parameter)
        return math.log(max(p, 1e-300) / significance)

    if excess(lower_bound) > 0:
        return lower_bound
    width = 0.5
    while excess(high := min(lower_bound + width, limit)) <= 0:
        if high == limit:
            return limit
        width *= 2
    optimize.brentq(excess, best, high, xtol=_TOLERANCE)
    return best
