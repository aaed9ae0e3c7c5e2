"""Monte Carlo estimates of the balls-in-bins pair's privacy loss. They are not bounds.

Plain sampling needs over 1 / delta draws. Importance sampling draws from the pair's own components
with their means stretched and shifted towards the tail, and weights them back.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from dpaudit.core import randomness
from dpaudit.core.events import AllocationEvent
from dpaudit.core.profiles import bisect

_NUMBERS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Draws:
    """Privacy losses with their weights. delta(epsilon) is the mean of `terms(epsilon)`."""

    losses: np.ndarray
    weights: np.ndarray

    def terms(self, epsilon: float) -> np.ndarray:
        return self.weights * -np.expm1(np.minimum(epsilon - self.losses, 0))

    def epsilon(self, delta: float, errors: float = 0.0) -> float:
        """The epsilon at which the estimated delta, plus `errors` standard errors, is `delta`."""

        def holds(epsilon: float) -> bool:
            terms = self.terms(epsilon)
            return terms.mean() + errors * terms.std() / math.sqrt(len(terms)) <= delta

        return 0.0 if holds(0.0) else bisect(holds, precision=1e-4)


@dataclass(frozen=True)
class ImportanceSampler:
    """A proposal distribution for the outputs, whose draws are weighted back to the pair.

    It draws y from a mixture over the bins i and the `tilts` (t, s) of N(t m_i + s mean(m), I).
    """

    event: AllocationEvent
    remove: bool
    tilts: tuple[tuple[float, float], ...]

    def draw(self, rng: np.random.Generator, count: int) -> Draws:
        size = max(1, _NUMBERS_AT_ONCE // len(self.event.gram))
        parts = [self._draw(rng, min(size, count - done)) for done in range(0, count, size)]
        return Draws(*(np.concatenate(column) for column in zip(*parts, strict=True)))

    def _draw(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        gram = self.event.gram
        factor = self.event.factor
        norms = gram.diagonal()
        central = gram.mean(axis=0)
        t, s = np.array(self.tilts)[rng.integers(len(self.tilts), size=count)].T[..., None]
        products = rng.standard_normal((count, len(factor))) @ factor  # m_i . y
        products += t * gram[rng.integers(len(gram), size=count)] + s * central
        common = products.mean(axis=1)

        def log_density(t: float, s: float) -> np.ndarray:
            """The log density of one tilt's mixture, over Q's."""
            own = t * products - (t * t * norms / 2 + t * s * central)
            top = own.max(axis=1, keepdims=True)
            return (
                np.log(np.exp(own - top).mean(axis=1))
                + top[:, 0]
                + s * common
                - s * s * central.mean() / 2
            )

        loss = log_density(1, 0)
        densities = [log_density(*tilt) for tilt in self.tilts]
        proposal = special.logsumexp(densities, axis=0) - math.log(len(densities))
        return (loss, np.exp(loss - proposal)) if self.remove else (-loss, np.exp(-proposal))

    @classmethod
    def for_tail(cls, event: AllocationEvent, delta: float, remove: bool) -> "ImportanceSampler":
        """The proposal that reaches the tail at `delta` by one bin, by all, or half by each."""
        depth = max(-float(special.ndtri(delta)), 1.0)
        gram = event.gram
        one = depth / math.sqrt(gram.diagonal().max())
        together = depth / math.sqrt(gram.mean())
        if not remove:
            return cls(event, remove, ((0, -together), (0, -0.7 * together)))
        more = math.sqrt(1 + 2 * math.log(len(gram)) / depth**2)
        return cls(
            event,
            remove,
            (
                (1 + one, 0),
                (1 + 0.7 * one, 0),
                (1, together),
                (1 + 0.7 * one * more, 0.5 * together),
            ),
        )


@functools.lru_cache(maxsize=2)
def estimate(event: AllocationEvent, delta: float, seed: int = 0) -> tuple[float, float, float]:
    """Epsilon, and the ends of an approximate 99% interval for it."""
    rng = randomness.generator(np.random.SeedSequence(seed))
    count = int(np.clip(5e6 / len(event.gram), 5000, 100_000))
    sides = [
        ImportanceSampler.for_tail(event, delta, remove).draw(rng, count)
        for remove in (True, False)
    ]
    middle, low, high = (
        max(side.epsilon(delta, errors) for side in sides) for errors in (0, -2.58, 2.58)
    )
    return middle, low, high
