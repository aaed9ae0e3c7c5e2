"""Renyi divergences of the balls-in-bins pair, from its Gram matrix G (already over sigma^2)."""

import math

import numpy as np
from scipy import special

from dpaudit.accountants.renyi import RenyiProfile

_BUDGET = 30_000_000  # Transitions of the dynamic program, over all bins.
_MOST_AT_ONCE = 1_000_000
_ORDER_LIMITS = (12, 16, 24, 32, 48, 64, 128, 256)


def _distances(bins: int) -> np.ndarray:
    apart = np.abs(np.subtract.outer(np.arange(bins), np.arange(bins)))
    return np.minimum(apart, bins - apart)


def banded_divergences(gram: np.ndarray, bands: int, top: int) -> np.ndarray:
    """R(P || Q) at the orders 2 to `top`, reading G only at cyclic distances under `bands`.

    At order a, exp((a - 1) R) is the mean, over all ways to throw a balls into the bins, of the
    exponential of G summed over pairs of balls. The program visits the bins in turn. Its state is
    the number of balls so far, and the counts of the visited bins that a later one is close to.
    """
    bins = len(gram)
    factorials = special.gammaln(np.arange(top + 1) + 1)
    states = np.zeros((1, 1), int)
    weights = np.zeros(1)
    kept = list[int]()
    previous = None
    for i in range(bins):
        staying = [j for j in [*kept, i] if i < bins - 1 and (j > i + 1 - bands or j < bands - 1)]
        columns = [position for position, j in enumerate([*kept, i]) if j in staying]
        if previous is None or previous[1] != columns or not np.array_equal(previous[0], states):
            # Away from the two ends every bin has the same moves, so they are found once.
            previous = (states, columns)
            source, count, starts, following = _moves(states, columns, top)
            neighbours = states[source, 1:].astype(float)
        close = np.array([min(i - j, bins - i + j) < bands for j in kept], bool)
        terms = weights[source] - factorials[count] + gram[i, i] * count * (count - 1) / 2
        terms += count * (neighbours @ (gram[i, kept] * close))
        largest = np.maximum.reduceat(terms, starts)
        terms -= largest.repeat(np.diff(starts, append=len(terms)))
        states = following
        weights = largest + np.log(np.add.reduceat(np.exp(terms), starts))
        kept = staying
    orders = np.arange(2, top + 1)
    return (weights[2:] + factorials[2:] - orders * math.log(bins)) / (orders - 1)


def _moves(states: np.ndarray, columns: list[int], top: int) -> tuple[np.ndarray, ...]:
    """Every (state, count) pair, sorted by the state that it leads to; where each of those states
    starts in that list; and the states themselves."""
    source, count = np.nonzero(states[:, :1] + np.arange(top + 1) <= top)
    extended = np.column_stack([states[source, 1:], count])
    following = np.column_stack([states[source, 0] + count, extended[:, columns]])
    keys = np.ravel_multi_index(tuple(following.T), (top + 1,) * following.shape[1])
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    return source[order], count[order], starts, following[order[starts]]


def truncated_divergences(gram: np.ndarray, bands: int, top: int) -> np.ndarray:
    """An upper bound on R(P || Q) at the orders 2 to `top`, for any G.

    With t its largest entry outside the bands, G <= H + t for the banded H = G - t, and adding t to
    every entry adds a t / 2 to the divergence of order a.
    """
    outside = float(gram[_distances(len(gram)) >= bands].max(initial=0))
    return banded_divergences(gram - outside, bands, top) + np.arange(2, top + 1) * outside / 2


def _affordable(bins: int, bands: int, top: int) -> bool:
    moves = math.comb(top + 2 * bands, 2 * bands)
    return moves <= _MOST_AT_ONCE and moves * bins <= _BUDGET


def remove_profile(gram: np.ndarray, delta: float) -> tuple[RenyiProfile, list[str]]:
    """The remove direction's profile, and notes on where it is loose.

    It is exact if G's bandwidth is affordable, and otherwise truncated.
    """
    bins = len(gram)
    needed = 1 + int(_distances(bins)[gram > 0].max(initial=0))
    exact = _affordable(bins, needed, _ORDER_LIMITS[0])
    profiles = []
    for bands in sorted({1, min(needed, 2), needed if exact else 1}):
        for top in (
            t for t in _ORDER_LIMITS if t == _ORDER_LIMITS[0] or _affordable(bins, bands, t)
        ):
            divergences = (
                np.maximum(truncated_divergences(gram, bands, top), 0) * (1 + 1e-12) + 1e-13 * bins
            )
            profile = RenyiProfile(np.arange(2.0, top + 1), divergences)
            if profile.by_order(delta).argmin() < top - 2:
                break
        profiles.append(profile)
    merged = RenyiProfile(
        *(
            np.concatenate([getattr(p, part) for p in profiles])
            for part in ("orders", "divergences")
        )
    )
    notes = []
    if not exact:
        notes.append(
            "The Rényi accountant would need too many states for this strategy's bandwidth, so it "
            "fell back to truncation at 2 bands. Its bound is valid, but looser."
        )
    best = min(profiles, key=lambda profile: profile.epsilon(delta))
    if best.by_order(delta).argmin() == len(best.orders) - 1:
        notes.append(
            "The Rényi bound is best at the largest order tried, so a larger one could lower it."
        )
    return merged, notes


def add_loss_moments(gram: np.ndarray) -> tuple[float, float]:
    """The mean and variance of a Gaussian that is never below the add direction's loss."""
    return float(np.trace(gram)) / (2 * len(gram)), float(gram.mean())


def add_profile(gram: np.ndarray) -> RenyiProfile:
    """The add direction's profile, from the Gaussian of `add_loss_moments`."""
    mean, variance = add_loss_moments(gram)
    orders = np.concatenate([np.arange(2.0, 257), 2.0 ** np.arange(9, 15)])
    return RenyiProfile(orders, mean + (orders - 1) * variance / 2)
