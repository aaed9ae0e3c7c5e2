"""Turning a family of tests into a lower confidence bound."""

import math
from collections.abc import Callable

from scipy import optimize

_TOLERANCE = 1e-6


def largest_rejected(
    p_value: Callable[[float], float], level: float, floor: float = 0.0, limit: float = 64.0
) -> float:
    """The largest parameter whose null hypothesis is rejected, or `floor` if that one is not.

    The nulls must be nested, growing with the parameter, so that rejecting one rejects all below
    it. The value returned has itself been rejected: the root is approached from below.
    """
    best = floor

    def excess(parameter: float) -> float:
        nonlocal best
        p = p_value(parameter)
        if p <= level:
            best = max(best, parameter)
        return math.log(max(p, 1e-300) / level)

    if excess(floor) > 0:
        return floor
    width = 0.5
    while excess(high := min(floor + width, limit)) <= 0:
        if high == limit:
            return limit
        width *= 2
    optimize.brentq(excess, best, high, xtol=_TOLERANCE)
    return best
