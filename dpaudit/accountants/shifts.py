"""The cheapest way to close the gap between two coupled runs of Noisy-ZOGD by shifting its noise.

docs/proofs/noisy-zogd.md defines the problem, and proves that each step here can only overstate
its cost. Lengths are in units of b, the most that the audited record adds to the gap in a step, and
costs in units of (b / s_in)^2.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from dpaudit.core.errors import Refusal

_TILTS = np.array([0.5, 2, 5, 9, 14, 24, 60])  # Each is a Chernoff parameter times the mean cost.
_GRID_STEP, _FEWEST_GAPS = 0.035, 24
_ANGLES, _INNER_CELLS = 24, 40
_LEVELS = (0.0, 0.6, 0.97, 1.0)
_MOST_WORK = 40_000_000  # Steps, times gaps, times outcomes of the directions.
_ROUNDING = 1e-10  # In the logarithm, for each step.


@dataclass(frozen=True)
class Coupling:
    directions: int
    dimension: int
    middle: float
    """g: what a gradient step multiplies a gap by, at the middle curvature."""
    spread: float
    """rho: how far that can be off."""
    across: float
    """The cost of a shift across the directions, over that of one along them: (s_in / s_out)^2."""
    diameter: float

    @functools.cached_property
    def gaps(self) -> np.ndarray:
        """The grid, which is even near 0 and geometric beyond 1."""
        reach = math.asinh(self.diameter)
        grid = np.sinh(np.linspace(0, reach, max(_FEWEST_GAPS, math.ceil(reach / _GRID_STEP))))
        return np.append(grid[:-1], self.diameter)

    @functools.cached_property
    def outcomes(self) -> np.ndarray:
        """[3, outcomes]: what a step multiplies a gap by along the directions and across them, and
        the chance of that. The law lies above the true one, for every increasing convex cost."""
        a, b = self.directions / 2, (self.dimension - self.directions) / 2
        ends = np.arcsin(np.sqrt(special.betaincinv(a, b, [1e-5, 1 - 1e-5])))
        tail = np.geomspace(max(ends.max(), 1e-12), math.pi / 2, 4)[1:-1]
        angles = np.unique([0, *np.linspace(ends[0], ends[1], _ANGLES), *tail, math.pi / 2]).clip(
            0, math.pi / 2
        )
        squares = np.sin(angles) ** 2

        def within(a_more: float, b_more: float) -> np.ndarray:
            """The mean of B^a_more (1 - B)^b_more, over each cell alone."""
            whole = (
                special.poch(a, a_more)
                * special.poch(b, b_more)
                / special.poch(a + b, a_more + b_more)
            )
            return whole * np.diff(special.betainc(a + a_more, b + b_more, squares))

        chances, widths = within(0, 0), np.diff(angles)
        stretches = 1 / np.cos(widths / 2)
        lower = np.sin(angles[1:]) * within(0, 0.5) - np.cos(angles[1:]) * within(0.5, 0)
        lower = np.clip(lower / (np.sin(widths) * stretches), 0, chances)
        found = [
            (
                self.middle * t * math.sin(angle) + self.spread * level,
                t * math.cos(angle),
                p * share,
            )
            for i, t in enumerate(stretches)
            for level, share in self._largest(squares[i], squares[i + 1])
            for angle, p in ((angles[i], lower[i]), (angles[i + 1], chances[i] - lower[i]))
        ]
        outcomes = np.array([one for one in found if one[2] > 0]).T.copy()
        if not (np.isfinite(outcomes).all() and abs(outcomes[2].sum() - 1) < 1e-11):
            raise Refusal("the law of so many directions cannot be computed precisely")
        return outcomes

    def _largest(self, least: float, most: float) -> list[tuple[float, float]]:
        """A few values of sqrt(L) with their chances, given that B is from `least` to `most`."""
        if self.spread == 0:
            return [(0.0, 1.0)]
        k, d = self.directions, self.dimension
        (u, u_chances), (other, chances) = _cells(1, d - 2), _cells(k - 1, d - k - 1)
        sides = [
            (1 - least) * end[:, None] + np.outer(1 - end, other[1:]) for end in (u[:-1], u[1:])
        ]
        widest = np.clip(0.5, least, most)
        corner, off = np.maximum(*sides), widest * (1 - widest) * u[1:, None]
        largest = (most + corner) / 2 + np.sqrt((most - corner) ** 2 / 4 + off)
        roots, chances = (
            np.sqrt(np.minimum(largest, 1)).ravel(),
            np.outer(u_chances, chances).ravel(),
        )
        levels = np.unique(np.quantile(roots, _LEVELS))
        # Each value is split between the two levels around it, so that its mean is kept.
        shares = [np.interp(roots, levels, hat) @ chances for hat in np.eye(len(levels))]
        return list(zip(levels.tolist(), shares, strict=True))

    def moments(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """Some values of lambda, and for each an upper bound on log E exp(lambda cost)."""
        return _moments(self, steps)


def _cells(first: int, second: int) -> tuple[np.ndarray, np.ndarray]:
    """The edges and chances of cells of Beta(first / 2, second / 2). A zero makes it a point."""
    if first <= 0 or second <= 0:
        return np.full(2, float(first > 0)), np.ones(1)
    edges = special.betaincinv(first / 2, second / 2, np.linspace(0, 1, _INNER_CELLS + 1) ** 0.7)
    edges = np.unique([0, *edges, 1])
    return edges, np.diff(special.betainc(first / 2, second / 2, edges))


@functools.lru_cache(maxsize=64)
def _moments(coupling: Coupling, steps: int) -> tuple[np.ndarray, np.ndarray]:
    gaps, outcomes = coupling.gaps, coupling.outcomes
    most = max(100, _MOST_WORK // (len(gaps) * outcomes.shape[1]))

    def logarithm(tilt: float) -> float:
        return _compiled()(gaps, *outcomes, coupling.across, tilt, steps, most)

    slight = 1e-4 / min(steps, most)
    tilts = _TILTS * slight / logarithm(slight)
    return tilts, np.array([logarithm(tilt) + _ROUNDING * steps for tilt in tilts])


@functools.cache
def _compiled() -> Callable[..., Any]:
    import numba  # It is slow to import.

    return numba.njit(_backwards)


def _backwards(
    gaps: np.ndarray,
    along: np.ndarray,
    across: np.ndarray,
    chances: np.ndarray,
    price: float,
    tilt: float,
    steps: int,
    most: int,
) -> float:
    """The backward recursion: log E exp(tilt cost), over `steps`, of which it takes `most`.

    A shift leaves x / (1 + nu) of the gap along the directions and y / (1 + nu / price) across
    them, as the best one does for some nu. Any nu is valid, so a local search for it is enough.
    """
    size, count = len(gaps), len(chances)
    nus, places = np.ones((size, count)), np.zeros((size, count), np.int64)
    later, now, terms = np.zeros(size), np.zeros(size), np.zeros(count)
    least = np.inf
    for step in range(min(steps, most)):
        for i in range(size):
            top = 0.0
            for j in range(count):
                x, y = gaps[i] * along[j] + 1, gaps[i] * across[j]
                best, nu, place = tilt * (x * x + price * y * y), nus[i, j], places[i, j]
                if step:  # The last step must close all the gap.
                    found, trial, factor, turns = np.inf, nu, 1.12, 0
                    while turns < 2 and 1e-12 < trial < 1e12:
                        left_x, left_y = x / (1 + trial), y / (1 + trial / price)
                        left, value = math.sqrt(left_x * left_x + left_y * left_y), np.inf
                        if left <= gaps[-1]:
                            while gaps[place + 1] < left:
                                place += 1
                            while gaps[place] > left:
                                place -= 1
                            share = (left - gaps[place]) / (gaps[place + 1] - gaps[place])
                            value = later[place] + share * (later[place + 1] - later[place])
                            value += tilt * ((x - left_x) ** 2 + price * (y - left_y) ** 2)
                        if value < found or found == np.inf:
                            found, nu = value, trial
                        else:
                            factor, turns = 1 / factor, turns + 1
                        trial = nu * factor
                        if turns == 0 and trial > 1e12:
                            factor, turns, trial = 1 / factor, 1, nu / factor
                    best, nus[i, j], places[i, j] = min(best + later[0], found), nu, place
                terms[j], top = best, max(top, best)
            total = 0.0
            for j in range(count):
                total += chances[j] * math.exp(terms[j] - top)
            now[i] = top + math.log(total)
        later, now = now, later
        # No further step adds more than this one did anywhere. And any gap is within the diameter.
        rise = max(np.max(later - now), 0.0) if step else np.inf
        remaining = steps - 1 - step
        least = min(least, later[-1], later[0] + (remaining * rise if remaining else 0.0))
        if later[0] > 0.999 * least:
            break
    return least
