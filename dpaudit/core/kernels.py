"""Compiling numerical loops with Numba."""

from typing import Any

import numba
import numpy as np

_OPTIONS: Any = {"fastmath": {"contract", "reassoc", "nsz"}, "error_model": "numpy"}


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
    """The highest power's coefficient comes first."""
    result = np.float32(0)
    for coefficient in coefficients:
        result = result * x + coefficient
    return result
