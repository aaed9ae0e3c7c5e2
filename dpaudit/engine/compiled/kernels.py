"""Compiling numerical loops with Numba, and elementary functions that it can vectorise."""

import math
from typing import Any

import numba
import numpy as np

_OPTIONS: Any = {"fastmath": {"contract", "reassoc", "nsz"}, "error_model": "numpy"}
_F = np.float32
# Taylor coefficients. Each series is within 1e-7 on the range that it serves.
_ARTANH = tuple(_F(1 / (2 * k + 1)) for k in range(4, -1, -1))
_EXPONENTIAL = tuple(_F(1 / math.factorial(k)) for k in range(7, -1, -1))


def kernel(function: Any) -> Any:
    """Compile `function` on its first call, and keep the result on disk if there is a place for it.

    Sums may be reordered, but NaN and infinity keep their meaning. Numba notices changes to a
    kernel's own file only: after editing a kernel that others call, delete their `__pycache__`.
    """
    try:
        return numba.njit(function, cache=True, **_OPTIONS)
    except RuntimeError:
        return numba.njit(function, **_OPTIONS)


@kernel
def polynomial(coefficients: tuple[np.float32, ...], x: np.float32) -> np.float32:
    """A polynomial's value at `x`. The highest power's coefficient comes first."""
    result = np.float32(0)
    for coefficient in coefficients:
        result = result * x + coefficient
    return result


@kernel
def log(x: np.float32) -> np.float32:
    """The natural logarithm.

    x = 2^e m with m within a factor of sqrt 2 of 1, and log m = 2 artanh((m - 1) / (m + 1)).
    """
    bits = _F(x).view(np.int32)
    exponent = np.int32(np.int32(bits - 0x3F3504F3) >> 23)
    mantissa = np.int32(bits - (exponent << 23)).view(np.float32)
    ratio = (mantissa - _F(1)) / (mantissa + _F(1))
    return _F(exponent) * _F(math.log(2)) + _F(2) * ratio * polynomial(_ARTANH, ratio * ratio)


@kernel
def exp(x: np.float32) -> np.float32:
    """The exponential, for x <= 0.

    Below -40 it is 0, which keeps slow denormal numbers out of the products.
    """
    twos = np.floor((x if x > _F(-40) else _F(-40)) * _F(1 / math.log(2)) + _F(0.5))
    power = np.int32((np.int32(twos) + 127) << 23).view(np.float32)
    return _F(0) if x < _F(-40) else power * polynomial(_EXPONENTIAL, x - twos * _F(math.log(2)))
