"""A privacy curve summed up as one number: the mu of Gaussian DP, with what that gives away."""

import math

import numpy as np
from scipy import special

from dpaudit.accountants import Accounting
from dpaudit.core.curves import TradeoffCurve
from dpaudit.core.profiles import GaussianProfile, bisect

EXCEPTION = 1e-10
"""The true-positive rate by which an attack may exceed the Gaussian curve. Without any, sampling
would not lower mu at all."""


def summary(accounting: Accounting) -> tuple[float, float] | None:
    """The least mu whose curve lies above the accountants', and the largest gap between the two.

    The gap is how far both error rates of an attack can be understated by that mu.
    """
    profiles = accounting.profiles.values()
    if not profiles or not math.isfinite(accounting.epsilon):
        return None
    best = accounting.profiles[min(accounting.epsilons, key=accounting.epsilons.__getitem__)]
    if isinstance(best, GaussianProfile):
        return best.mu, 0.0

    def is_past(epsilon: float) -> bool:
        return min(one.delta(np.array([epsilon]))[0] for one in profiles) <= EXCEPTION / 2

    curve = TradeoffCurve.from_profiles(profiles, bisect(is_past, precision=0.01))
    # The Gaussian curve is concave and both are symmetric, so half of the corners decide.
    corners = (curve.fpr + curve.tpr <= 1 + 1e-12) & (curve.tpr > EXCEPTION)
    gaps = special.ndtri(curve.tpr[corners] - EXCEPTION) - special.ndtri(curve.fpr[corners])
    if not math.isfinite(mu := gaps.max(initial=0)):
        return None
    scores = np.linspace(-8 - mu, 8, 4001)
    fpr, tpr = special.ndtr(scores), special.ndtr(scores + mu)
    below = np.interp(fpr + tpr, curve.fpr + curve.tpr, curve.tpr)
    return float(mu), float(max(0.0, np.max(tpr - below)))
