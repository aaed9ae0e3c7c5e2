"""Lower bounds on the privacy loss of Poisson-sampled Gaussian steps, with no sampling error.

Each step's output is rounded to the index of a cell, and the test sums the indices. For any cut,
the event S that the sum reaches it has delta(epsilon) >= P(S) - exp(epsilon) Q(S), however coarse
the cells are. Both probabilities come from a convolution, tilted so that its rounding error is
small beside the tail. No accountant's code is used.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import fft, signal, special

from dpaudit.core.errors import AuditError
from dpaudit.core.events import GaussianEvent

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


def tails(event: GaussianEvent, delta: float) -> list[Tails]:
    """Both directions, each sharpest near `delta`."""
    if event.sample_rate == 1 or event.steps == 0:
        mu = event.unamplified_mu
        cuts = mu - special.ndtri(delta) + np.linspace(-8, 1, 20_001)
        return [Tails(special.log_ndtr(mu - cuts) - 1e-12, special.log_ndtr(-cuts) * (1 - 1e-14))]
    if event.noise_multiplier < 0.05:
        raise AuditError("noise_multiplier: the search needs at least 0.05 under Poisson sampling.")
    cells = _CELLS
    while True:
        log_p, log_q, spacing = _step(event, delta, cells)
        pairs = (log_p, log_q), (log_q[::-1], log_p[::-1])
        found = [_composed(*pair, spacing, event.steps, delta) for pair in pairs]
        if all(found):
            return [one for one in found if one]
        cells //= 4


def _step(event: GaussianEvent, delta: float, cells: int) -> tuple[np.ndarray, np.ndarray, float]:
    """The logs of P and Q on cells of equal width in the privacy loss, and that width."""
    shift, rate = 1 / event.noise_multiplier, event.sample_rate
    other = -shift if event.adjacency == "replace-one" else 0.0
    depth = -special.ndtri(1e-4 * delta / event.steps)
    x = np.linspace(other - depth, shift + depth, 200_001)

    def log_ratio(mean: float) -> np.ndarray:
        return np.logaddexp(math.log1p(-rate), math.log(rate) + mean * x - mean**2 / 2)

    loss = log_ratio(shift) - log_ratio(other)
    edges = np.interp(np.linspace(loss[0], loss[-1], cells + 1), loss, x)
    edges[[0, -1]] = -np.inf, np.inf

    def normal(mean: float) -> np.ndarray:
        """From whichever tail is nearer, so that small masses keep their precision."""
        left, right = np.diff(special.ndtr(edges - mean)), -np.diff(special.ndtr(mean - edges))
        return np.where(edges[1:] < mean, left, right)

    with np.errstate(divide="ignore"):
        log_p, log_q = (
            np.log((1 - rate) * normal(0) + rate * normal(mean)) for mean in (shift, other)
        )
    return log_p, log_q, (loss[-1] - loss[0]) / cells


def _composed(
    log_p: np.ndarray, log_q: np.ndarray, spacing: float, steps: int, delta: float
) -> Tails | None:
    """None if the sum spreads over too many cells."""
    index = np.arange(len(log_p))
    slopes = spacing * np.geomspace(1e-3, 1e4, 50)
    moments = special.logsumexp(log_p + slopes[:, None] * index, axis=1)
    slope = slopes[np.argmin((steps * moments - math.log(delta)) / slopes)]  # Chernoff's choice.
    tilts = [(log_p, slope), (log_q, slope + spacing)]
    scales = [float(special.logsumexp(law + tilt * index)) for law, tilt in tilts]
    laws = [law + tilt * index - scale for (law, tilt), scale in zip(tilts, scales, strict=True)]
    low = max(0, min(math.floor(_reach(law, steps, -1)) for law in laws))
    high = min(steps * int(index[-1]), max(math.ceil(_reach(law, steps, 1)) for law in laws))
    if high - low > _LONGEST:
        return None
    size, sums = (
        fft.next_fast_len(max(high - low + 1, len(index)), real=True),
        np.arange(low, high + 1),
    )
    error, logs = 2 * _LOST + 1e-13 * steps + 1e-11, []
    for law, (_, tilt), scale, sign in zip(laws, tilts, scales, (-1, 1), strict=True):
        mass = fft.irfft(fft.rfft(np.exp(law), size) ** steps, size)[sums % size]
        # At each cut: the tilted mass above it, discounted back to the cut.
        tail = signal.lfilter([1.0], [1.0, -math.exp(-tilt)], mass[::-1])[::-1]
        with np.errstate(divide="ignore"):
            logs.append(np.log(np.maximum(tail + sign * error, 0)) + steps * scale - tilt * sums)
    return Tails(np.minimum(logs[0], 0), logs[1])


def _reach(law: np.ndarray, steps: int, side: int) -> float:
    """By Chernoff's bound, the sum passes this point with probability at most `_LOST`."""
    slopes = np.geomspace(1e-8, 10, 40)
    moments = special.logsumexp(law + side * slopes[:, None] * np.arange(len(law)), axis=1)
    return side * float(np.min((steps * moments - math.log(_LOST)) / slopes))
