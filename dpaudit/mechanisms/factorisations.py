"""The named strategies. The optimised ones minimise the error of the noisy prefix sums."""

import functools
from collections.abc import Callable

import numpy as np
from scipy import optimize, special

from dpaudit.core.errors import AuditError
from dpaudit.mechanisms.strategies import BandedInverse, Buffered, Toeplitz, inverse_series

_TIGHT = {"ftol": 1e-14, "gtol": 1e-9, "maxiter": 300}


def _square_root(bands: int, sign: int) -> np.ndarray:
    """The series of (1 - x)^(sign / 2)."""
    j = np.arange(1, bands)
    return np.cumprod(np.concatenate([[1.0], (2 * j - 2 - sign) / (2 * j)]))


def error(inverse: np.ndarray) -> float:
    """The mean variance of the prefix sums, from the first column of C^-1."""
    with np.errstate(over="ignore", invalid="ignore"):
        return float(np.nan_to_num(np.mean(np.cumsum(np.cumsum(inverse) ** 2)), nan=1e300))


def squared_sensitivity(column: np.ndarray, bins: int) -> float:
    """The first bin's squared sensitivity, for the least non-increasing column above `column`."""
    envelope = np.maximum.accumulate(np.abs(column)[::-1])[::-1]
    rows = np.pad(envelope, (0, -len(column) % bins)).reshape(-1, bins)
    return float(np.sum(rows.cumsum(axis=0).ravel()[: len(column)] ** 2))


def _banded(bands: np.ndarray, steps: int) -> Toeplitz:
    return Toeplitz(np.pad(bands, (0, steps - len(bands))), len(bands) - 1)


def _from_inverse(bands: np.ndarray, steps: int) -> BandedInverse:
    return BandedInverse(inverse_series(bands, steps), len(bands) - 1, bands)


def _minimised(
    cost: Callable[[np.ndarray], float], first: np.ndarray, bounds: tuple[float, float]
) -> np.ndarray:
    """The bands that minimise `cost`, starting from `first`, with the first band held at 1."""
    if len(first) == 1:
        return first
    found = optimize.minimize(
        lambda rest: np.log(cost(np.append(1.0, rest))),
        first[1:],
        method="L-BFGS-B",
        jac="3-point",
        bounds=[bounds] * (len(first) - 1),
        options=_TIGHT,
    )
    return np.append(1.0, found.x)


def identity(bands: int, steps: int, bins: int) -> Toeplitz:
    """Independent noise."""
    return _banded(np.ones(1), steps)


def bsr(bands: int, steps: int, bins: int) -> Toeplitz:
    """The banded square root: that of the prefix-sum matrix, cut to `bands`."""
    return _banded(_square_root(bands, -1), steps)


def bisr(bands: int, steps: int, bins: int) -> Toeplitz:
    """The banded inverse square root: the same root, with its inverse cut to `bands`."""
    return _from_inverse(_square_root(bands, 1), steps)


def bandmf(bands: int, steps: int, bins: int) -> Toeplitz:
    """The Toeplitz strategy with `bands` optimised bands."""
    if bands > bins:
        raise AuditError(
            f"mechanism.bands: bandmf is designed for at most {bins}, one for each bin."
        )
    cost = lambda c: error(inverse_series(c, steps)) * (c @ c)  # noqa: E731
    return _banded(_minimised(cost, _square_root(bands, -1), (0, 1)), steps)


def bandinvmf(bands: int, steps: int, bins: int) -> Toeplitz:
    """The Toeplitz strategy whose inverse has `bands` optimised bands."""

    def cost(d: np.ndarray) -> float:
        with np.errstate(over="ignore"):
            spread = squared_sensitivity(inverse_series(d, steps), bins)
        return min(error(np.pad(d, (0, steps - len(d)))) * spread, 1e300)

    # Bands that are not positive keep C non-negative, which the accountants need.
    return _from_inverse(_minimised(cost, _square_root(bands, 1), (-1, 0)), steps)


def blt(bands: int, steps: int, bins: int) -> Toeplitz:
    """The buffered linear Toeplitz strategy, with `bands` optimised buffers."""

    def strategy(free: np.ndarray) -> Buffered:
        # This form keeps the sum of scale / decay under 1, and so the noise stable.
        decays = special.expit(free[:bands])
        return Buffered.of(decays, decays * special.softmax(np.append(free[bands:], 0))[:-1], steps)

    def cost(free: np.ndarray) -> float:
        column = strategy(free).column
        return float(
            np.log(error(inverse_series(column, steps)) * squared_sensitivity(column, bins))
        )

    first = np.concatenate([np.linspace(0, np.log(bins + 1), bands), np.linspace(-0.5, -2, bands)])
    limits = [(-12, 12)] * len(first)
    return strategy(optimize.minimize(cost, first, bounds=limits, options={"maxiter": 60}).x)


STRATEGIES = {f.__name__: functools.cache(f) for f in (identity, bsr, bisr, bandmf, bandinvmf, blt)}
