"""The privacy profile of a mixture of unit Gaussians on a line against the standard one."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from dpaudit.core.profiles import bisect

_POINTS = 2000


@dataclass(frozen=True)
class Mixture:
    """P = sum of `weights` N(`means`, 1), with non-negative means, against Q = N(0, 1)."""

    means: np.ndarray
    weights: np.ndarray

    def points(self, remove: bool) -> tuple[np.ndarray, np.ndarray]:
        """Exact points (epsilon, delta) of P against Q if `remove`, else of Q against P.

        The likelihood ratio rises along the line, so each threshold x gives one, in closed form.
        Epsilon ascends. Delta is convex in exp(epsilon), so chords between them lie above it.
        """
        x = np.linspace(-10, self.means.max() + 10, _POINTS)[:, None]
        with np.errstate(divide="ignore"):
            log_weights = np.log(self.weights)
        loss = np.logaddexp.reduce(self.means * x - self.means**2 / 2 + log_weights, axis=1)
        side = 1 if remove else -1
        under_p = np.logaddexp.reduce(
            special.log_ndtr(side * (self.means - x)) + log_weights, axis=1
        )
        under_q = special.log_ndtr(-side * x[:, 0])
        first, second = (under_p, under_q) if remove else (under_q, under_p)
        deltas = np.exp(first) - np.exp(side * loss + second)
        return np.maximum.accumulate(side * loss[::side]), np.clip(deltas[::side], 0, 1)

    def epsilon(self, delta: float) -> float:
        """The worse direction's epsilon, by interpolation: for heuristics, not for guarantees."""
        curves = [(eps, np.log(deltas + 1e-300)) for eps, deltas in map(self.points, (True, False))]

        def holds(epsilon: float) -> bool:
            return all(np.interp(epsilon, *curve) <= np.log(delta) for curve in curves)

        return 0.0 if holds(0.0) else bisect(holds)
