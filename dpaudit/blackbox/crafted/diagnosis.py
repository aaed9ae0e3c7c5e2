"""Reading the probes' scores for the likely cause of a failure. These are estimates only."""

import math

import numpy as np

from dpaudit.core.events import GaussianEvent

Sampling = tuple[float, int]
"""The sampling rate and the number of steps that were seen."""


def size_matters(scores: np.ndarray, member: np.ndarray) -> bool:
    """Whether the noise probe's larger canaries move their weights further than its smaller."""
    small, large = (scores[:, i::2][member[:, i::2]] for i in (0, 1))
    if min(small.size, large.size) < 2 or not np.isfinite(scores).all():
        return False
    error = math.sqrt(small.var() / small.size + large.var() / large.size)
    return bool(large.mean() - small.mean() > 3.5 * error)


UNCLIPPED = (
    "A larger oversized gradient moves the model further, so records are not "
    "clipped one by one: the clipping is missing, comes after averaging, or is bypassed by an "
    "unwrapped optimizer or loss."
)


def of_noise(
    apparent: float | None, event: GaussianEvent | None, sampling: Sampling | None, records: int
) -> str:
    """The likely reason for too little noise, given that the canaries were clipped."""
    if event is None or apparent is None:
        return "There is too little noise for this epsilon."
    if sampling and (overuse := math.prod(sampling) / (event.sample_rate * event.steps)) > 1.15:
        expected = event.noise_multiplier / overuse  # With larger batches; more steps cost less.
        if 0.7 * expected < apparent < 1.3 * expected * math.sqrt(overuse):
            return (
                f"Each record is used {overuse:.1f} times as often as accounted for: there are "
                "more steps or larger batches than claimed."
            )
    words = f"The noise multiplier appears to be {apparent:.3g}, not {event.noise_multiplier:.3g}"
    if apparent == 0:
        return "No noise reaches the weights."
    if 0.7 < apparent * event.sample_rate * records / event.noise_multiplier < 1.4:
        return f"{words}: the noise is probably divided by the batch size once too often."
    if apparent > event.noise_multiplier:
        return (
            "The noise has about the claimed size, but some records leave a far larger trace than "
            "Poisson sampling allows. A batch is probably used again, or not drawn anew."
        )
    words += ": the noise is too small, or is not scaled by the clip norm that is really used."
    if sampling is None:
        words += " More steps, larger batches and clipping by another norm look alike."
    return words
