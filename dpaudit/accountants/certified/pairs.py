"""The dominating pairs that can be sampled. Each is a mixture P of Gaussians against one, Q.

The privacy loss is L = log(P / Q), and the noise has been scaled to a deviation of 1.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from scipy import sparse, special

from dpaudit.core.events import AllocationEvent, MinSepEvent

_HIGHEST_POWER = 64
_PRODUCTS_PER_NUMBER = 400  # A dense matrix's multiplications, in the time of one Gaussian draw.


class DominatingPair(Protocol):
    """Its draws for "remove" have the weights w, with delta = E[w (1 - exp(epsilon - L))+]."""

    power: int
    """The draws are tilted towards Q (P / Q)^power."""
    log_bound: float
    """No draw's log w is above this, less (power - 1) L."""
    cost: float
    """Of one draw, in Gaussian numbers."""

    def absent(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Losses of draws from Q."""

    def tilted(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Losses and weights."""


@functools.cache
def _compiled(kernel: Callable[..., Any]) -> Callable[..., Any]:
    import numba

    return numba.njit(kernel, nogil=True)


def log_largest_term(power: int, log_bound: float, epsilons: Any) -> Any:
    """The most that w (1 - exp(epsilon - L)) can be, over all L."""
    peak = special.xlog1py(power - 1, -1 / power) - math.log(power)
    return log_bound + peak - (power - 1) * epsilons


def _attracted(pulls: np.ndarray, uniforms: np.ndarray, ratios: np.ndarray) -> np.ndarray:
    """Throw balls into the bins, each drawn towards the earlier ones by `pulls` [bins, bins].

    Each row of `ratios` starts at 1 and takes the product of its balls' pulls. The result is each
    row's importance weight.
    """
    bins, weights = len(pulls), np.ones(len(ratios))
    for row in range(len(ratios)):
        own = ratios[row]
        for uniform in uniforms[row]:
            total = own.sum()
            weights[row] *= total / bins
            left, chosen = uniform * total - own[0], 0
            while left >= 0 and chosen < bins - 1:
                chosen += 1
                left -= own[chosen]
            for other in range(bins):
                own[other] *= pulls[chosen, other]
    return weights


class Bins:
    """Balls-in-bins. A tilted draw has the means of `power` bins at once."""

    def __init__(self, event: AllocationEvent, epsilon: float) -> None:
        """The power is the one that needs the least work near `epsilon`."""
        gram, factor, bins = event.gram, event.factor, len(event.gram)
        self.pulls, self.halves = np.exp(gram), gram.diagonal() / 2
        is_kept = np.abs(factor) > 1e-13 * np.abs(factor).max()
        is_sparse = is_kept.mean() < 0.02
        self.factor = sparse.csc_array(factor * is_kept) if is_sparse else factor * is_kept
        base = bins * (2 if is_sparse else 1.5 + bins / _PRODUCTS_PER_NUMBER) + 10
        bounds, raised = [0.0], self.pulls.copy()
        while len(bounds) < _HIGHEST_POWER and (step := np.log(raised.mean(1).max())) < epsilon:
            bounds.append(bounds[-1] + step)
            raised *= self.pulls
        powers = np.arange(1, len(bounds) + 1)
        costs = base + 0.2 * bins * powers
        terms = [log_largest_term(power, bound, epsilon) for power, bound in enumerate(bounds, 1)]
        best = int(np.argmin(terms + np.log(costs)))
        self.power, self.log_bound, self.cost = best + 1, bounds[best], float(costs[best])

    def _ratios(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """[count, bins]: each bin's likelihood ratio, under Q."""
        products = rng.standard_normal((count, self.factor.shape[0])) @ self.factor
        products -= self.halves
        return np.exp(products, out=products)

    def absent(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return np.log(self._ratios(rng, count).mean(axis=1))

    def tilted(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        shifts = np.ones((count, len(self.pulls)))
        weights = _compiled(_attracted)(self.pulls, rng.random((count, self.power)), shifts)
        losses = np.log(np.einsum("ij,ij->i", shifts, self._ratios(rng, count)) / len(self.pulls))
        return losses, weights * np.exp((1 - self.power) * np.maximum(losses, 0))


def _summed_paths(joins: np.ndarray, chance: float, gap: int) -> np.ndarray:
    """The log of P / Q for each column of `joins` [steps, count]: each step's ratio if joined.

    Backwards, `ahead` holds the ratio of the rest of the run for a record that is free from each of
    the next `gap` steps.
    """
    steps, count = joins.shape
    ahead, logs = np.ones((gap, count)), np.zeros(count)
    for step in range(steps - 1, -1, -1):
        here, following = ahead[step % gap], ahead[(step + 1) % gap]
        for run in range(count):
            here[run] = (1 - chance) * following[run] + chance * joins[step, run] * here[run]
            if here[run] < 1e-50 or here[run] > 1e50:
                scale = ahead[:, run].max()
                for place in range(gap):
                    ahead[place, run] /= scale
                logs[run] += math.log(scale)
    resting = ahead[1:].sum(axis=0)
    return logs + np.log((ahead[0] + chance * resting) / (1 + (gap - 1) * chance))


class MinSep:
    """b-min-sep sampling, drawn from P itself. No two of a record's columns overlap."""

    power, log_bound = 1, 0.0

    def __init__(self, event: MinSepEvent) -> None:
        self.event, self.diagonals = event, event.diagonals / event.noise_multiplier
        bands, steps = self.diagonals.shape
        self.columns = sparse.dia_array(
            (self.diagonals, -np.arange(bands)), (steps, steps)
        ).T.tocsr()
        self.halves = (self.diagonals**2).sum(axis=0)[:, None] / 2
        self.cost = steps * (1.8 + bands / 16) + 10

    def losses(self, outputs: np.ndarray) -> np.ndarray:
        """Those of `outputs` [steps, count]."""
        joins = self.columns @ outputs
        joins -= self.halves
        joins = np.exp(joins.clip(-300, 300, out=joins), out=joins)
        return _compiled(_summed_paths)(joins, self.event.chance, self.event.min_sep)

    def absent(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self.losses(rng.standard_normal((self.event.steps, count)))

    def tilted(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        event, runs = self.event, np.arange(count)
        outputs = rng.standard_normal((event.steps + len(self.diagonals), count))
        free = rng.choice(event.min_sep, count, p=event.first_free)
        while len(runs):
            joined = free + rng.geometric(event.chance, len(runs)) - 1
            runs, joined = runs[joined < event.steps], joined[joined < event.steps]
            below = np.arange(len(self.diagonals))[:, None]
            outputs[joined + below, runs] += self.diagonals[:, joined]
            free = joined + event.min_sep
        return self.losses(outputs[: event.steps]), np.ones(count)
