"""The exact epsilon of one pair of worlds on the ridge, by carrying their densities along a grid.

It describes that landscape alone, and is numerical, so it is a reference and never a bound.
"""

import math

import numpy as np
from scipy import fft

from dpaudit.core.profiles import bisect

_CELLS_PER_DEVIATION = 25
_MOST_WORK = 3e7  # Cells times steps.


def epsilon(
    pushes: np.ndarray, drift: float, position: float, deviation: float, delta: float
) -> float | None:
    """The pair's epsilon at `delta`, or None if it would take long or be lost in rounding.

    The process is x <- x + push + drift sign(x - position) + N(0, deviation^2) from 0, with no
    drift in the first step. `pushes` is [steps, 2], a column for each world.
    """
    steps = len(pushes)
    width = deviation / _CELLS_PER_DEVIATION
    reach = steps * drift + np.abs(pushes).sum(axis=0).max() + abs(position)
    reach += 10 * deviation * math.sqrt(steps)
    if 2 * reach * steps > _MOST_WORK * width:
        return None
    size = fft.next_fast_len(math.ceil(2 * reach / width), real=True)
    x = position + (np.arange(size) - size // 2 + 0.5) * width  # The ridge lies between two cells.
    frequencies = 2 * np.pi * fft.rfftfreq(size, width)
    blur = np.exp(-((frequencies * deviation) ** 2) / 2)
    shift = np.exp(-1j * frequencies * drift)
    masses = np.exp(-(((x - pushes[0][:, None]) / deviation) ** 2) / 2)
    masses /= masses.sum(axis=1, keepdims=True)
    for push in pushes[1:]:
        moved = (
            fft.rfft(masses * (x > position)) * shift + fft.rfft(masses * (x < position)) / shift
        )
        masses = fft.irfft(moved * blur * np.exp(-1j * frequencies * push[:, None]), size)
    masses = np.where(masses > 1e-15 * masses.max(), masses, 0)

    def holds(value: float) -> bool:
        excess = np.maximum(masses - math.exp(min(value, 700)) * masses[::-1], 0)
        return bool(excess.sum(axis=1).max() <= delta)

    if not holds(20):  # Beyond this the transforms' rounding would decide the answer.
        return None
    return 0.0 if holds(0) else bisect(holds, precision=1e-5)
