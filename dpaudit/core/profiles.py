"""Privacy profiles: delta as a function of epsilon, the form in which every claim is stated."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import special


class Profile(Protocol):
    """An upper bound on a mechanism's privacy profile, in both directions at once.

    One that keeps them apart also has `by_direction(epsilons)`: the deltas of "remove" and "add".
    """

    def delta(self, epsilons: np.ndarray) -> np.ndarray:
        """Delta at each of the ascending, non-negative `epsilons`."""

    def epsilon(self, delta: float) -> float:
        """The smallest epsilon that holds at `delta`, rounded up."""


def bisect(holds: Callable[[float], bool], start: float = 1.0, precision: float = 1e-9) -> float:
    """The point above which `holds` is true, approached from the side where it is.

    Infinite if `holds` is false for every number. `precision` is relative.
    """
    low, high = 0.0, start
    while not holds(high):
        low, high = high, 2 * high
        if high > 1e300:
            return math.inf
    while high - low > precision * high and high > 1e-300:
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


def gaussian_delta(mu: float | np.ndarray, epsilons: np.ndarray) -> np.ndarray:
    """For a positive and finite `mu`."""
    point = mu / 2 - epsilons / mu
    # The second term through erfcx, in which exp(eps) cancels exactly and cannot overflow.
    with np.errstate(over="ignore"):
        second = np.exp(-(point**2) / 2) * special.erfcx((mu - point) / math.sqrt(2)) / 2
    return np.maximum(special.ndtr(point) - second, 0.0)


@dataclass(frozen=True)
class GaussianProfile:
    """The exact privacy profile of N(0, 1) against N(mu, 1).

    delta(eps) = Phi(mu/2 - eps/mu) - exp(eps) Phi(-mu/2 - eps/mu), with Phi the normal CDF.
    """

    mu: float

    @classmethod
    def meeting(cls, epsilon: float, delta: float) -> "GaussianProfile":
        """The profile whose delta at `epsilon` is just `delta`."""
        return cls(bisect(lambda mu: cls(mu).delta(np.array([epsilon]))[0] >= delta))

    def delta(self, epsilons: np.ndarray) -> np.ndarray:
        if self.mu == 0 or self.mu > 1e150:
            return np.full(np.shape(epsilons), float(self.mu > 0))
        return gaussian_delta(self.mu, epsilons)

    def epsilon(self, delta: float) -> float:
        if self.delta(np.zeros(1))[0] <= delta:
            return 0.0
        if delta == 0:
            return math.inf
        return bisect(lambda eps: self.delta(np.array([eps]))[0] <= delta, precision=1e-12)

    def epsilon_from_below(self, delta: float) -> float:
        """Epsilon at `delta` rounded down, for converting a lower bound on mu."""
        return self.epsilon(delta) * (1 - 2e-12)
