"""Accountants for matrix mechanisms under balls-in-bins sampling.

They follow the outline of Schuchardt and Kalinin (arXiv 2601.21636), with details derived for
dpaudit in docs/matrix-mechanisms.md. P is the mixture and Q the standard Gaussian of an
`AllocationEvent`: "remove" is P against Q, and "add" is Q against P.
"""

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dpaudit.accountants.allocation import conditional, orders, random_allocation
from dpaudit.core.errors import Refusal
from dpaudit.core.events import AllocationEvent, RedrawnEvent
from dpaudit.core.profiles import GaussianProfile, Profile


@dataclass(frozen=True)
class Directions:
    """The best of several bounds in each direction, and then the worse direction."""

    remove: Sequence[Profile]
    add: Sequence[Profile]
    notes: Sequence[str] = ()

    def by_direction(self, epsilons: np.ndarray) -> np.ndarray:
        best = [
            np.min([p.delta(epsilons) for p in side], axis=0) for side in (self.remove, self.add)
        ]
        return np.array(best)

    def delta(self, epsilons: np.ndarray) -> np.ndarray:
        return self.by_direction(epsilons).max(axis=0)

    def epsilon(self, delta: float) -> float:
        return max(min(p.epsilon(delta) for p in side) for side in (self.remove, self.add))


@dataclass(frozen=True)
class _Shifted:
    """A Gaussian privacy loss whose mean is higher by `shift`."""

    gaussian: GaussianProfile
    shift: float

    def delta(self, epsilons: np.ndarray) -> np.ndarray:
        return np.where(
            epsilons < self.shift, 1.0, self.gaussian.delta(np.maximum(epsilons - self.shift, 0))
        )

    def epsilon(self, delta: float) -> float:
        return self.gaussian.epsilon(delta) + self.shift


def require_noise(event: AllocationEvent | RedrawnEvent) -> None:
    if not 1e-6 < event.noise_multiplier < 1e100:
        raise Refusal("it is unreliable at so extreme a noise multiplier")


def unamplified(event: AllocationEvent, delta: float) -> GaussianProfile:
    """The profile if the record's bin were public, and the worst one."""
    longest = float(np.linalg.norm(event.means, axis=0).max())
    return GaussianProfile(longest / event.noise_multiplier if event.noise_multiplier else math.inf)


def direct_add(event: AllocationEvent) -> Profile:
    """The add direction's profile, whose loss is at most Gaussian by the inequality of means."""
    mean, variance = orders.add_loss_moments(event.gram)
    return _Shifted(GaussianProfile(math.sqrt(variance)), max(0.0, mean - variance / 2))


@functools.lru_cache(maxsize=2)
def renyi(event: AllocationEvent, delta: float) -> Directions:
    """The bound from the pair's Renyi divergences in each direction."""
    require_noise(event)
    remove, notes = orders.remove_profile(event.gram, delta)
    return Directions([remove], [orders.add_profile(event.gram)], notes)


@functools.lru_cache(maxsize=2)
def conditional_composition(event: AllocationEvent, delta: float) -> Directions:
    """The bound from composing a dominating pair for each step, given the steps before it."""
    require_noise(event)
    remove, add = (conditional.profile(event.factor, delta / 2, side) for side in (True, False))
    found = Directions([remove], [add])
    found.epsilon(delta)  # Refuses here if delta is too small for it.
    return found


@functools.lru_cache(maxsize=2)
def allocation_pld(event: AllocationEvent, delta: float) -> Directions:
    """The bound from a random allocation with independent noise that dominates the pair."""
    require_noise(event)
    remove, add = random_allocation.best_reduction(event.gram, delta).profiles(delta)
    return Directions([remove], [add])


def best_per_direction(event: AllocationEvent, delta: float) -> Directions:
    """The best of all the other bounds, taken in each direction apart."""
    require_noise(event)
    remove: list[Profile] = [unamplified(event, delta)]
    add = [*remove, direct_add(event)]
    for accountant in (renyi, conditional_composition, allocation_pld):
        with contextlib.suppress(Refusal):
            found = accountant(event, delta)
            remove = [*remove, *found.remove]
            add = [*add, *found.add]
    return Directions(remove, add)
