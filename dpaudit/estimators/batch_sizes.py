"""Whether batches are too large, or too often hold one record, for Poisson sampling."""

import numpy as np
from scipy import special


def excess(
    sizes: np.ndarray, most: int, records: int, rates: np.ndarray, level: float
) -> str | None:
    """What refutes these sampling `rates` at `level`, in words. `most` is one record's uses."""
    steps, rate = len(sizes), float(rates.mean())
    expected = f"where the sampling rate gives about {rate * records:.4g}"
    if 2 * upper_tail(int(sizes.sum()), steps * records, rate) <= level:
        return (
            f"The batches are larger than accounted for: they average {sizes.mean():.4g} of "
            f"{records:,} records, {expected}."
        )
    if 4 * steps * upper_tail(sizes, records, rates) <= level:
        return f"Some batches are larger than accounted for: one has {sizes.max():,}, {expected}."
    if 4 * records * upper_tail(most, steps, rate) <= level:
        return (
            f"Some records are sampled more often than accounted for: one is used {most:,} times, "
            f"where the sampling rate gives about {rates.sum():.3g}."
        )
    return None


def upper_tail(count: np.ndarray | int, trials: int, chance: np.ndarray | float) -> float:
    """The least P(Binomial >= count). By Hoeffding, it covers unequal trials with that mean."""
    tails = special.betainc(np.maximum(count, 1), np.maximum(trials - count + 1, 1), chance)
    tails = np.where(count > trials, 0.0, tails)
    return float(np.where(count >= trials * chance + 1, tails, 1.0).min())
