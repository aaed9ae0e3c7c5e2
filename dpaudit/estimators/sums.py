"""The law of a sum of independent numbers, by FFT convolution, rounded towards larger sums."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import fft, special

_MOST_CELLS = 1 << 20
_OUTSIDE = 1e-15  # The mass that may lie beyond each end of the window.


@dataclass(frozen=True)
class Law:
    """A law on ascending `values`, stochastically above the true one but for the mass `lost`."""

    values: np.ndarray
    masses: np.ndarray
    lost: float = 0.0

    @property
    def mean(self) -> float:
        return float(self.masses @ self.values)

    def tails(self) -> np.ndarray:
        """An upper bound on P(X >= value), at each of `values`."""
        return np.minimum(np.cumsum(self.masses[::-1])[::-1] + self.lost, 1.0)

    def tail(self, value: float) -> float:
        """An upper bound on P(X >= value)."""
        return min(1.0, float(self.masses[self.values >= value].sum()) + self.lost)

    def coarsened(self, cells: int) -> "Law":
        """The law with neighbours merged upwards, into at most `cells` values that have mass."""
        starts = np.arange(0, len(self.values), math.ceil(len(self.values) / cells))
        masses = np.add.reduceat(self.masses, starts)
        values = self.values[np.append(starts[1:], len(self.values)) - 1]
        kept = masses > 1e-18
        return Law(values[kept], masses[kept], self.lost + float(masses[~kept].sum()))


def of_sum(terms: Sequence[tuple[Law, int]], spacing: float) -> Law:
    """The law of the sum of each term's independent copies, given as (law, copies).

    Values are rounded up to multiples of `spacing`, or of a larger step if that needs too many.
    """
    if len(terms) == 1 and terms[0][1] == 1:
        return terms[0][0]
    spacing *= max(1, math.ceil((_reach(terms, 1) - _reach(terms, -1)) / spacing / _MOST_CELLS))
    terms = [
        (Law(np.ceil(law.values / spacing - 1e-9), law.masses, law.lost), copies)
        for law, copies in terms
    ]
    low, high = math.floor(_reach(terms, -1)), math.ceil(_reach(terms, 1))
    size = fft.next_fast_len(high - low + 1, real=True)
    transform = np.ones(size // 2 + 1, complex)
    for law, copies in terms:
        wrapped = np.bincount(law.values.astype(np.int64) % size, law.masses, size)
        transform *= fft.rfft(wrapped) ** copies
    sums = np.arange(low, high + 1)
    masses = np.maximum(fft.irfft(transform, size)[sums % size], 0)
    rounding = sum(copies * (law.lost + 1e-15) for law, copies in terms) + 1e-13
    return Law(sums * spacing, masses, 2 * _OUTSIDE + rounding)


def _reach(terms: Sequence[tuple[Law, int]], side: int) -> float:
    """The point that the sum passes with probability at most `_OUTSIDE`, by Chernoff's bound."""
    centre = sum(copies * law.mean for law, copies in terms)
    end = sum(copies * law.values[-1 if side > 0 else 0] for law, copies in terms)
    variance = sum(copies * law.masses @ (law.values - law.mean) ** 2 for law, copies in terms)
    if variance == 0:
        return float(end)
    slopes = np.geomspace(1e-3, 30, 40) / math.sqrt(variance)
    moments = sum(
        copies
        * special.logsumexp(side * slopes[:, None] * (law.values - law.mean), b=law.masses, axis=1)
        for law, copies in terms
    )
    distance = float(np.min((moments - math.log(_OUTSIDE)) / slopes))
    return centre + side * min(distance, abs(end - centre))
