"""Conditional composition: bound each step's posterior over the bins, and compose the steps.

`rows` [steps, bins] is any matrix whose Gram matrix is the event's, in units of the noise.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import special

from dpaudit.accountants.pld import LossDistribution, PldProfile
from dpaudit.core.errors import Refusal
from dpaudit.core.mixtures import Mixture

_TEMPERATURES = np.array([np.inf, 10, 3, 1, 0.3, 0.1])[:, None, None]
_STEP_POINTS = 20_000
_COMPOSED_POINTS = 400_000
_MOST_WORK = 3e9


def step_pairs(rows: np.ndarray, failure: float, remove: bool) -> Iterator[Mixture]:
    """For each step, a pair that dominates it, except on paths of total probability `failure`."""
    bins = rows.shape[1]
    sizes = np.abs(rows)
    # Entries that are only rounding error are raised to one value, and count as tied.
    sizes = np.maximum(sizes, sizes.min(axis=1, keepdims=True) + 1e-13 * sizes.max())
    raised = (sizes > sizes.min(axis=1, keepdims=True)).sum(axis=1)
    if raised.sum() * bins * (bins + 1000) > _MOST_WORK:
        raise Refusal("it would take too long with this many bins and bands")
    risk = failure / max(raised[1:].sum(), 1)
    past, disjoint = np.zeros((bins, bins)), np.count_nonzero(rows, axis=1).max() <= 1
    for row, size, count in zip(rows, sizes, raised, strict=True):
        order = np.argsort(size, kind="stable")
        hazards = (
            special.expit(-_thresholds(past, order, count, risk, remove, disjoint))
            if count
            else np.zeros(0)
        )
        hazards = np.append(1.0, hazards)
        survivals = np.append(np.cumprod(1 - hazards[:0:-1])[::-1], 1.0)
        yield Mixture(size[order[bins - count - 1 :]], hazards * survivals)
        used = np.flatnonzero(row)
        past[np.ix_(used, used)] += np.outer(row[used], row[used])


def _thresholds(
    past: np.ndarray, order: np.ndarray, count: int, risk: float, remove: bool, disjoint: bool
) -> np.ndarray:
    """Lower limits on the log-odds of the earlier bins against the last `count` of `order`.

    Each limit fails with probability at most `risk`.

    By Jensen's inequality those log-odds are at least a linear function of the outputs so far, one
    for each distribution over the earlier bins. Several are tried, none chosen on the outputs.
    """
    bins = len(past)
    chosen = order[-count:]
    norms = past.diagonal()
    earlier = np.argsort(order) < np.arange(bins - count, bins)[:, None]
    distances = norms[chosen, None] + norms - 2 * past[chosen]
    v = special.softmax(np.where(earlier, -distances / (2 * _TEMPERATURES), -np.inf), axis=2)
    entropy = special.entr(v).sum(axis=2)
    v[:, np.arange(count), chosen] = -1
    # Without overlaps `past` is diagonal, and the product is most of the time at 1,000 bins.
    shifts = v * norms if disjoint else (v.reshape(-1, bins) @ past).reshape(v.shape)
    spread = np.sqrt(np.maximum((shifts * v).sum(axis=2), 0))
    lowest = spread * special.ndtri(risk)
    if remove:  # Under P the function is a mixture of Gaussians, one for each bin.
        low = lowest + shifts.min(axis=2)
        high = np.minimum(
            lowest + shifts.max(axis=2),
            shifts.min(axis=2) + spread * special.ndtri(min(risk * bins, 1 - 1e-9)),
        )
        for _ in range(24):
            middle = (low + high) / 2
            standard = (middle[..., None] - shifts) / np.maximum(spread, 1e-300)[..., None]
            safe = special.ndtr(standard).mean(axis=2) <= risk
            low, high = np.where(safe, middle, low), np.where(safe, high, middle)
        lowest = low
    return (entropy - v @ norms / 2 + lowest).max(axis=0)


def _on_grid(pair: Mixture, spacing: float, remove: bool) -> Any:
    from dp_accounting.pld import pld_pmf

    epsilons, deltas = pair.points(remove)
    first, last = math.floor(epsilons[0] / spacing), math.ceil(epsilons[-1] / spacing) + 1
    grid = np.exp(np.arange(first, last + 1) * spacing)
    chords = np.interp(grid, np.append(0, np.exp(epsilons)), np.append(1, deltas))
    falling = np.maximum.accumulate(chords[::-1])[::-1]
    return pld_pmf.create_pmf_pessimistic_connect_dots_fixed_gap(
        spacing, first, last, falling
    ).to_dense_pmf()


def profile(rows: np.ndarray, failure: float, remove: bool) -> PldProfile:
    """One direction's profile, with `failure` added to delta for the paths that are left out."""
    sizes = np.abs(rows).max(axis=1)
    largest = float(sizes.max())
    total = float(np.linalg.norm(sizes))
    if largest > 20:
        raise Refusal("one step's privacy loss is too large for its grid")
    spacing = max(
        largest * (10 + largest / 2) / _STEP_POINTS, total * (10 + total / 2) / _COMPOSED_POINTS
    )
    steps = [_on_grid(pair, spacing, remove) for pair in step_pairs(rows, failure, remove)]
    while len(steps) > 1:  # In pairs, so that most transforms are short.
        merged = [a.compose(b, 1e-16) for a, b in zip(steps[::2], steps[1::2], strict=False)]
        steps = merged + steps[2 * len(merged) :]
    return PldProfile([LossDistribution(steps[0])], slack=failure + 1e-15 * len(rows))
