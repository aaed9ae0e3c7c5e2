"""Privacy loss distributions through dp-accounting, on a grid that fits time and memory."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpaudit.core.errors import Refusal
from dpaudit.core.events import GaussianEvent, NoiseSchedule, sensitivity
from dpaudit.core.profiles import GaussianProfile, Profile, bisect

_SMALLEST_DELTA = 1e-12
_STEP_POINTS = 100_000
_COMPOSED_POINTS = 3_000_000
_MOST_STEPS = 10**7
_TRUNCATED_MASS = 1e-15
_DOES_NOT_FIT = "the privacy loss does not fit a grid at this noise and length"


class LossDistribution:
    """One direction's privacy loss on a grid, with delta(epsilon) answered in constant time.

    dp-accounting walks the whole grid in Python for each query, which takes a minute on a large
    one. This file is the only reader of its private fields.
    """

    def __init__(self, pmf: Any) -> None:
        from scipy import signal

        dense = pmf.to_dense_pmf()
        self.spacing = dense._discretization
        self.infinite_mass = dense._infinity_mass
        skipped = min(max(0, -dense._lower_loss), dense.size)  # Negative losses never count.
        self.first = dense._lower_loss + skipped
        downwards = np.append(np.maximum(dense._probs[skipped:], 0), 0.0)[::-1]
        # From each grid point up: the mass, and the mass weighted by exp(that point - loss).
        self.mass = np.cumsum(downwards)[::-1]
        self.discounted = signal.lfilter([1], [1, -math.exp(-self.spacing)], downwards)[::-1]

    def delta(self, epsilons: np.ndarray) -> np.ndarray:
        above = np.floor(epsilons / self.spacing) + 1 - self.first
        index = np.clip(above, 0, len(self.mass) - 1).astype(int)
        gap = np.minimum(epsilons - (index + self.first) * self.spacing, 0)
        return self.infinite_mass + self.mass[index] - np.exp(gap) * self.discounted[index]


@dataclass(frozen=True)
class PldProfile:
    """The worst of the pessimistic `directions`, plus `slack` on delta for rounding errors."""

    directions: Sequence[LossDistribution]
    slack: float

    def by_direction(self, epsilons: np.ndarray) -> np.ndarray:
        each = np.array([direction.delta(epsilons) for direction in self.directions])
        return np.clip(each + self.slack, self.slack, 1)

    def delta(self, epsilons: np.ndarray) -> np.ndarray:
        return self.by_direction(epsilons).max(axis=0)

    def epsilon(self, delta: float) -> float:
        least_delta = max(direction.infinite_mass for direction in self.directions) + self.slack
        if delta < max(_SMALLEST_DELTA, 1.01 * least_delta):
            raise Refusal("delta is too close to the rounding error of its Fourier transforms")
        if self.delta(np.zeros(1))[0] <= delta:
            return 0.0
        return bisect(lambda epsilon: self.delta(np.array([epsilon]))[0] <= delta)


def account(event: GaussianEvent, delta: float, coarse: bool = False) -> Profile:
    """The profile from composing the steps' privacy loss distributions.

    A `coarse` grid is about ten times as fast, and loosens epsilon by about a thousandth. Without
    sampling the loss is Gaussian, and needs no grid.
    """
    if event.sample_rate == 1 and 0 < event.unamplified_mu <= 1e3:
        return GaussianProfile(event.unamplified_mu)
    return composed((event,), coarse)


def composed(schedule: NoiseSchedule, coarse: bool = False) -> PldProfile:
    """The profile of stretches of steps that differ in noise or rate."""
    events = [
        event if event.sample_rate < 1 else GaussianEvent(1 / event.unamplified_mu, 1)
        for event in schedule
        if event.unamplified_mu > 0
    ]
    if not events:
        raise Refusal("the record is never used, so there is no privacy loss to compose")
    if not all(1e-3 <= event.noise_multiplier <= 1e6 for event in events):
        raise Refusal(_DOES_NOT_FIT)
    spacing = max(map(_finest_spacing, events))
    if (
        len(events) == 1 and events[0].sample_rate == 1
    ):  # The exact Gaussian bound stands beside it.
        spacing *= 4
    if coarse:
        typical = max(event.sample_rate / event.noise_multiplier for event in events)
        spacing = max(spacing, min(20 * spacing, typical / 5))
    return on_grid(events, spacing, _one_step)


def on_grid(
    events: Sequence[GaussianEvent],
    spacing: float,
    one_step: Callable[[GaussianEvent, float], list[Any]],
) -> PldProfile:
    """The composition of each event's steps, on the finest grid from `spacing` up that fits."""
    from dp_accounting.pld import common, pld_pmf

    steps = sum(event.steps for event in events)
    while True:
        if spacing > 50 or steps > _MOST_STEPS:
            raise Refusal(_DOES_NOT_FIT)
        stretches = [(one_step(replace(event, steps=1), spacing), event.steps) for event in events]
        ends = [
            [
                common.compute_self_convolve_bounds(pmf._probs, n, _TRUNCATED_MASS)
                if n > 1
                else (0, pmf.size - 1)
                for pmf in step
            ]
            for step, n in stretches
        ]
        points = sum(max(high - low for low, high in both) for both in ends)
        if points <= _COMPOSED_POINTS:
            break
        spacing *= 1.1 * points / _COMPOSED_POINTS
    try:
        with np.errstate(over="raise"):
            wholes = [
                [pmf.self_compose(n, _TRUNCATED_MASS) if n > 1 else pmf for pmf in step]
                for step, n in stretches
            ]
    except FloatingPointError:
        raise Refusal(_DOES_NOT_FIT) from None
    join = functools.partial(pld_pmf.compose_pmfs, tail_mass_truncation=_TRUNCATED_MASS)
    sides = [
        functools.reduce(join, (whole[side % len(whole)] for whole in wholes))
        for side in range(max(map(len, wholes)))
    ]
    return PldProfile([*map(LossDistribution, sides)], slack=1e-15 + 1e-16 * steps)


def with_gaussian(pmf: Any, mu: float) -> Any:
    """One direction's privacy loss distribution, composed with a Gaussian mechanism."""
    if mu * (20 + mu) > _COMPOSED_POINTS * pmf._discretization:
        raise Refusal(_DOES_NOT_FIT)
    gaussian = _one_step(GaussianEvent(1 / mu, 1), pmf._discretization)[0]
    return pmf.compose(gaussian, _TRUNCATED_MASS)


def _finest_spacing(event: GaussianEvent) -> float:
    """The grid's spacing: fine against one step's typical loss, if that many points fit."""
    shift = 1 / event.noise_multiplier
    rate = event.sample_rate
    absent = math.log1p(-rate) if rate < 1 else -math.inf
    # One step's loss at ten deviations beyond the shifted mean, where dp-accounting stops.
    reach = float(np.logaddexp(absent, math.log(rate) + shift * (10 + shift / 2)))
    wanted = min(1e-4, rate * shift / 10)
    # The grid's error grows with the steps composed, so a single step needs far fewer points.
    points = _STEP_POINTS if event.steps > 1 else _STEP_POINTS // 10
    return max(wanted, sensitivity(event.adjacency) * reach / points, 1e-12)


@functools.lru_cache(maxsize=32)
def _one_step(event: GaussianEvent, spacing: float) -> list[Any]:
    """The step's loss distribution in each direction that differs."""
    from dp_accounting import NeighboringRelation
    from dp_accounting.pld import privacy_loss_distribution

    if event.adjacency == "add-remove" and event.sample_rate < 1:
        return [_sampled_step(event, spacing, removes) for removes in (True, False)]
    relation = {
        "add-remove": NeighboringRelation.ADD_OR_REMOVE_ONE,
        "replace-one": NeighboringRelation.REPLACE_ONE,
    }[event.adjacency]
    step = privacy_loss_distribution.from_gaussian_mechanism(
        event.noise_multiplier,
        value_discretization_interval=spacing,
        sampling_prob=event.sample_rate,
        neighboring_relation=relation,
    )
    return directions(step)


def _sampled_step(event: GaussianEvent, spacing: float, removes: bool) -> Any:
    """One direction of a sampled step, with its deltas at all the grid's points taken at once.

    dp-accounting's own constructor finds each point's threshold in a Python loop.
    """
    from dp_accounting.pld import pld_pmf
    from dp_accounting.pld.privacy_loss_mechanism import AdjacencyType, GaussianPrivacyLoss

    noise, rate, sign = event.noise_multiplier, event.sample_rate, 1 if removes else -1
    direction = AdjacencyType.REMOVE if removes else AdjacencyType.ADD
    pair = GaussianPrivacyLoss(noise, sampling_prob=rate, adjacency_type=direction)
    ends = pair.connect_dots_bounds()
    low, high = math.floor(ends.epsilon_lower / spacing), math.ceil(ends.epsilon_upper / spacing)
    epsilons = np.arange(low, high + 1) * spacing
    # Past this end of the loss's range, the best test takes every output, or none.
    inside = sign * epsilons > math.log1p(-rate)
    deltas, losses = np.zeros(len(epsilons)), sign * epsilons[inside]
    deltas[~inside] = -np.expm1(epsilons[~inside]) if removes else 0
    unsampled = losses - math.log(rate) + np.log(-np.expm1(math.log1p(-rate) - losses))
    thresholds = -sign * (0.5 + unsampled * noise**2)
    deltas[inside] = pair.mu_upper_cdf(thresholds)
    deltas[inside] -= np.exp(epsilons[inside] + pair.mu_lower_log_cdf(thresholds))
    pmf = pld_pmf.create_pmf_pessimistic_connect_dots_fixed_gap(
        spacing, low, high, deltas.clip(0, 1)
    )
    return pmf.to_dense_pmf()


def directions(step: Any) -> list[Any]:
    """Those that differ, of one of dp-accounting's privacy loss distributions."""
    pmfs = [step._pmf_remove] if step._symmetric else [step._pmf_remove, step._pmf_add]
    return [pmf.to_dense_pmf() for pmf in pmfs]
