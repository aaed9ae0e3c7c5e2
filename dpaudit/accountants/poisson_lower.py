"""Lower bounds on the privacy loss of Poisson-sampled Gaussian steps, with no sampling error.

Each step's output is rounded to the index of a cell, and the test sums the indices. For any cut,
the event S that the sum reaches it has delta(epsilon) >= P(S) - exp(epsilon) Q(S), however coarse
the cells are. Both probabilities come from a convolution, tilted so that its rounding error is
small beside the tail. No accountant's code is used.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import fft, signal, special

from dpaudit.core.errors import AuditError
from dpaudit.core.events import GaussianEvent, NoiseSchedule

LEAST_NOISE = 0.05
_CELLS, _LONGEST = 1 << 14, 1 << 21
_LOST = 1e-13  # Of the tilted law: its mass outside the window.


@dataclass(frozen=True)
class Tails:
    """At each cut, log P(S) rounded down and log Q(S) rounded up, in one direction."""

    log_p: np.ndarray
    log_q: np.ndarray

    def delta(self, epsilon: float) -> float:
        with np.errstate(over="ignore"):
            return max(0.0, float(np.max(np.exp(self.log_p) - np.exp(epsilon + self.log_q))))

    def epsilon(self, delta: float) -> float:
        excess = np.exp(self.log_p) - delta
        return float(np.max(np.log(excess[excess > 0]) - self.log_q[excess > 0], initial=0.0))


def tails(schedule: NoiseSchedule, delta: float) -> list[Tails]:
    """Both directions, each sharpest near `delta`."""
    if all(event.sample_rate == 1 or event.steps == 0 for event in schedule):
        mu = math.hypot(*(event.unamplified_mu for event in schedule))
        cuts = mu - special.ndtri(delta) + np.linspace(-8, 1, 20_001)
        return [Tails(special.log_ndtr(mu - cuts) - 1e-12, special.log_ndtr(-cuts) * (1 - 1e-14))]
    if min(event.noise_multiplier for event in schedule) < LEAST_NOISE:
        raise AuditError("noise_multiplier: the search needs at least 0.05 under Poisson sampling.")
    counts = [event.steps for event in schedule]
    depth = -special.ndtri(1e-4 * delta / sum(counts))
    losses = [_losses(event, depth) for event in schedule]
    spacing = max(loss[-1] - loss[0] for _, loss in losses) / _CELLS
    while True:
        cells = [_cells(e, *grid, spacing) for e, grid in zip(schedule, losses, strict=True)]
        log_p, log_q = (_Sum(laws, counts) for laws in zip(*cells, strict=True))
        pairs = (log_p, log_q), (log_q.mirrored(), log_p.mirrored())
        found = [_composed(*pair, spacing, delta) for pair in pairs]
        if all(found):
            return [one for one in found if one]
        spacing *= 4


def _means(event: GaussianEvent) -> tuple[float, float]:
    """The mean of a step that the record joins, in each world, in deviations of the noise."""
    shift = 1 / event.noise_multiplier
    return shift, -shift if event.adjacency == "replace-one" else 0.0


def _losses(event: GaussianEvent, depth: float) -> tuple[np.ndarray, np.ndarray]:
    """A grid of one step's outputs, out to `depth` deviations, and the privacy loss at each."""
    (shift, other), rate = _means(event), event.sample_rate
    x = np.linspace(other - depth, shift + depth, 200_001)
    absent = math.log1p(-rate) if rate < 1 else -math.inf

    def log_ratio(mean: float) -> np.ndarray:
        return np.logaddexp(absent, math.log(rate) + mean * x - mean**2 / 2)

    return x, log_ratio(shift) - log_ratio(other)


def _cells(
    event: GaussianEvent, x: np.ndarray, loss: np.ndarray, spacing: float
) -> tuple[np.ndarray, np.ndarray]:
    """The logs of P and Q on cells that are `spacing` wide in the privacy loss."""
    count = max(1, round((loss[-1] - loss[0]) / spacing))
    edges = np.interp(loss[0] + spacing * np.arange(count + 1), loss, x)
    edges[[0, -1]] = -np.inf, np.inf

    def normal(mean: float) -> np.ndarray:
        """From whichever tail is nearer, so that small masses keep their precision."""
        left, right = np.diff(special.ndtr(edges - mean)), -np.diff(special.ndtr(mean - edges))
        return np.where(edges[1:] < mean, left, right)

    rate = event.sample_rate
    with np.errstate(divide="ignore"):
        log_p, log_q = (np.log((1 - rate) * normal(0) + rate * normal(m)) for m in _means(event))
    return log_p, log_q


@dataclass(frozen=True)
class _Sum:
    """The sum of independent indices: `counts[i]` of them have the log-probabilities `laws[i]`."""

    laws: Sequence[np.ndarray]
    counts: Sequence[int]

    @property
    def top(self) -> int:
        return sum(n * (len(law) - 1) for law, n in zip(self.laws, self.counts, strict=True))

    def mirrored(self) -> "_Sum":
        return _Sum([law[::-1] for law in self.laws], self.counts)

    def cumulants(self, slopes: np.ndarray) -> np.ndarray:
        """The log of the mean of exp(slope x sum), for each slope."""
        each = [special.logsumexp(w + slopes[:, None] * np.arange(len(w)), 1) for w in self.laws]
        return np.asarray(self.counts, float) @ np.array(each)

    def tilted(self, slope: float) -> "_Sum":
        laws = [law + slope * np.arange(len(law)) for law in self.laws]
        return _Sum([law - special.logsumexp(law) for law in laws], self.counts)

    def reach(self, side: int) -> float:
        """By Chernoff's bound, the sum passes this point with probability at most `_LOST`."""
        slopes = np.geomspace(1e-8, 10, 40)
        return side * float(np.min((self.cumulants(side * slopes) - math.log(_LOST)) / slopes))

    def masses(self, size: int) -> np.ndarray:
        """The law of the sum modulo `size`."""
        pairs = zip(self.laws, self.counts, strict=True)
        return fft.irfft(math.prod(fft.rfft(np.exp(law), size) ** n for law, n in pairs), size)


def _composed(p: _Sum, q: _Sum, spacing: float, delta: float) -> Tails | None:
    """None if the sum spreads over too many cells."""
    slopes = spacing * np.geomspace(1e-3, 1e4, 50)
    slope = slopes[
        np.argmin((p.cumulants(slopes) - math.log(delta)) / slopes)
    ]  # Chernoff's choice.
    sides = [(p, slope, -1), (q, slope + spacing, 1)]
    tilted = [world.tilted(tilt) for world, tilt, _ in sides]
    low = max(0, min(math.floor(world.reach(-1)) for world in tilted))
    high = min(p.top, max(math.ceil(world.reach(1)) for world in tilted))
    if high - low > _LONGEST:
        return None
    size = fft.next_fast_len(max(high - low + 1, *map(len, p.laws)), real=True)
    sums, error, logs = np.arange(low, high + 1), 2 * _LOST + 1e-13 * sum(p.counts) + 1e-11, []
    for (world, tilt, sign), law in zip(sides, tilted, strict=True):
        # At each cut: the tilted mass above it, discounted back to the cut.
        mass = law.masses(size)[sums % size]
        tail = signal.lfilter([1.0], [1.0, -math.exp(-tilt)], mass[::-1])[::-1]
        scale = world.cumulants(np.array([tilt]))[0]
        # The logs cancel large terms, and each step's masses are a little off too.
        margin = 1e-14 * (abs(scale) + tilt * sums) + 1e-11 * sum(p.counts) + 1e-9
        with np.errstate(divide="ignore"):
            logs.append(
                np.log(np.maximum(tail + sign * error, 0)) + scale - tilt * sums + sign * margin
            )
    return Tails(np.minimum(logs[0], 0), logs[1])
