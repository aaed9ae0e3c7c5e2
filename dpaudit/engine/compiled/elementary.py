"""Elementary functions of vectors, to about 1e-7, and operations across their lanes."""

import math
from collections.abc import Sequence

import numpy as np

from dpaudit.engine.compiled.jit import FLOAT, INT32, LANES, Pointer, Value

# Taylor coefficients, highest power first.
_ARTANH = [1 / (2 * k + 1) for k in range(4, -1, -1)]
_EXPONENTIAL = [1 / math.factorial(k) for k in range(7, -1, -1)]
_LEAST_POWER = -40  # Below it exp gives 0, which keeps slow denormal numbers out of the products.


def polynomial(coefficients: Sequence[float], x: Value) -> Value:
    """A polynomial's value at `x`. The highest power's coefficient comes first."""
    result = x.times(coefficients[0], coefficients[1])
    for coefficient in coefficients[2:]:
        result = result.times(x, coefficient)
    return result


def log(x: Value) -> Value:
    """The natural logarithm, for 1e-38 < x < 1e38.

    x = 2^e m with m within a factor of sqrt 2 of 1, and log m = 2 artanh((m - 1) / (m + 1)).
    """
    bits = x.cast("bitcast", INT32)
    power = (bits - 0x3F3504F3) & -(1 << 23)
    mantissa = (bits - power).cast("bitcast", FLOAT)
    ratio = (mantissa - 1) / (mantissa + 1)
    rest = (ratio + ratio) * polynomial(_ARTANH, ratio * ratio)
    return power.cast("sitofp", FLOAT).times(math.log(2) / 2**23, rest)


def exp(x: Value) -> Value:
    """The exponential, for x <= 0. NaN stays NaN."""
    rounder = 1.5 * 2**23  # Adding it leaves the nearest integer in the last bits.
    shifted = x.times(1 / math.log(2), rounder)
    power = ((shifted.cast("bitcast", INT32) + 127) << 23).cast("bitcast", FLOAT)
    result = power * polynomial(_EXPONENTIAL, (shifted - rounder).times(-math.log(2), x))
    return zero_where(x < _LEAST_POWER, result)


def tanh(x: Value) -> Value:
    """The hyperbolic tangent. Near 0 a series keeps its relative error small too."""
    decay = exp(x.through("fabs") * -2)
    far = ((1 - decay) / (1 + decay)).through("copysign", x)
    near = x * polynomial([62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1], x * x)
    return (x * x < 0.09).select(near, far)


def zero_where(condition: Value, x: Value) -> Value:
    return (condition ^ 1).select(x, 0)


def larger(first: Value, second: Value) -> Value:
    return (first > second).select(first, second)


def transposed(rows: list[Pointer]) -> list[Value]:
    """The columns of the square whose rows are the vectors at `rows`.

    Lanes move cheaply only within a group of four or as whole groups. So this moves the 4 x 4
    squares to their places, and then transposes each.
    """
    if LANES == 8:  # Loading the halves is cheaper than exchanging them.
        halves = [row.floats().vectors(4) for row in rows]
        moved = [[halves[i][h].lanes(range(8), halves[i + 4][h]) for h in (0, 1)] for i in range(4)]
    else:
        moved = [_interleaved([row[0] for row in rows[i::4]], 4, LANES) for i in range(4)]
    return [v for four in zip(*moved, strict=True) for v in _interleaved(list(four), 1, 4)]


def _interleaved(rows: list[Value], size: int, span: int) -> list[Value]:
    """Transpose the square of cells, of `size` lanes each, in every `span` lanes of `rows`."""
    half = len(rows) // 2
    cell, lane = np.divmod(np.arange(LANES) % span, size)
    low = np.arange(LANES) // span * span + cell // 2 * size + lane + cell % 2 * LANES
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [a.lanes(low + shift, b) for a, b in pairs for shift in (0, span // 2)]
    return rows


def add_lane_sums(vectors: Sequence[Value], target: Pointer, offsets: Sequence[int]) -> None:
    """Add the sum of each vector's lanes to the float at its offset from `target`."""
    for first in range(0, len(vectors), LANES):
        sums = _lane_sums(list(vectors[first : first + LANES]))
        places = offsets[first : first + LANES]
        breaks = [i for i, place in enumerate(places) if i == 0 or place != places[i - 1] + 1]
        for start, stop in zip(breaks, [*breaks[1:], len(places)], strict=True):
            (target + places[start]).vectors(stop - start)[0] += sums.lanes(range(start, stop))


def _lane_sums(vectors: list[Value]) -> Value:
    """The vector whose lane i is the sum of the lanes of `vectors[i]`.

    Each round adds neighbouring lanes, and packs the halved results of two vectors into one.
    """
    evens, odds = range(0, 2 * LANES, 2), range(1, 2 * LANES, 2)
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [a.lanes(evens, b) + a.lanes(odds, b) for a, b in pairs]
    return vectors[0]
