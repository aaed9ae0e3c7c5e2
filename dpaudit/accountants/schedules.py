"""Upper and lower bounds on the epsilon of Poisson DP-SGD whose noise or rate changes."""

import collections
import contextlib
import functools
import math
from collections.abc import Iterable

import numpy as np

from dpaudit import accountants
from dpaudit.accountants import Accounting, pld, poisson_lower
from dpaudit.core.errors import Refusal
from dpaudit.core.events import GaussianEvent, NoiseSchedule
from dpaudit.core.profiles import GaussianProfile, Profile

_MOST_STRETCHES, _MOST_FINE_STRETCHES = 24, 300


def merged(stretches: Iterable[tuple[float, float, int]]) -> NoiseSchedule:
    """The schedule of (noise multiplier, rate, steps). Their order does not matter to privacy."""
    steps: dict[tuple[float, float], int] = collections.defaultdict(int)
    for noise, rate, count in stretches:
        steps[rate, noise] += count
    return tuple(GaussianEvent(s, n, q) for (q, s), n in sorted(steps.items()) if n and q)


def coarsened(
    schedule: NoiseSchedule, more_private: bool, most: int = _MOST_STRETCHES
) -> NoiseSchedule:
    """Few stretches, each like the most or the least private of those that it replaces."""
    pick_noise, pick_rate = (max, min) if more_private else (min, max)
    groups = np.array_split(np.array(schedule), min(len(schedule), most))
    return tuple(
        GaussianEvent(
            pick_noise(event.noise_multiplier for event in group),
            sum(event.steps for event in group),
            pick_rate(event.sample_rate for event in group),
        )
        for group in groups
    )


@functools.lru_cache(maxsize=16)
def account(schedule: NoiseSchedule, delta: float) -> Accounting:
    """The upper bounds."""
    if len(schedule) == 1:
        return accountants.account(schedule[0], delta)
    if schedule:
        with contextlib.suppress(Refusal):
            return _of("pld", pld.composed(coarsened(schedule, False), coarse=True), delta)
    return unamplified(math.hypot(*(event.unamplified_mu for event in schedule)), delta)


def fine_epsilon(schedule: NoiseSchedule, delta: float) -> float:
    """An upper bound that takes longer than `account`'s, and is tighter for a long schedule."""
    if len(schedule) > _MOST_STRETCHES:
        with contextlib.suppress(Refusal):
            stretches = coarsened(schedule, False, _MOST_FINE_STRETCHES)
            return pld.composed(stretches, coarse=True).epsilon(delta)
    return account(schedule, delta).epsilon


def unamplified(mu: float, delta: float) -> Accounting:
    return _of("unamplified", GaussianProfile(mu), delta)


def _of(name: str, profile: Profile, delta: float) -> Accounting:
    return Accounting({name: profile}, {name: profile.epsilon(delta)}, {})


@functools.lru_cache(maxsize=64)
def lower_bound(schedule: NoiseSchedule, delta: float) -> float:
    """A lower bound on epsilon, for an observer of every step and the worst data."""
    if not schedule:
        return 0.0
    # More noise is post-processing, so raising it keeps the bound valid.
    stretches = tuple(
        GaussianEvent(max(e.noise_multiplier, poisson_lower.LEAST_NOISE), e.steps, e.sample_rate)
        for e in coarsened(schedule, True)
    )
    return max(tails.epsilon(delta) for tails in poisson_lower.tails(stretches, delta))
