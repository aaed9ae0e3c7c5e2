"""`certified_monte_carlo`: a bound from sampling the dominating pair.

The chance that the draws mislead it is added to delta. docs/proofs/certified-monte-carlo.md has
the argument.
"""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import loky
import numpy as np
from threadpoolctl import threadpool_limits

from dpaudit.accountants.allocation import monte_carlo
from dpaudit.accountants.certified import limits, pairs
from dpaudit.core import randomness
from dpaudit.core.errors import Refusal
from dpaudit.core.events import AllocationEvent, MinSepEvent
from dpaudit.core.profiles import GaussianProfile, bisect

NAME = "certified_monte_carlo"
TRIES = 8
"""The noises that a calibration may try. The chance of failure covers these, and one more."""
Certifiable = AllocationEvent | MinSepEvent

_WORK = 1.2e10  # Gaussian numbers, at an effort of 1.
_NUMBERS_AT_ONCE = 1 << 19
_PLAIN_HITS, _TILTED_HITS = 150, 1000  # Draws, in units of the largest term over delta.
_FEWEST, _ADD_DRAWS = 20_000, 100_000
_LARGEST_MU = 12.0


@dataclass(frozen=True)
class Certificate:
    remove: limits.Remove
    add: limits.Add
    failure: float
    draws: int

    def by_direction(self, epsilons: np.ndarray) -> np.ndarray:
        found = np.array([self.remove.delta(epsilons), self.add.delta(epsilons)])
        return np.minimum(found + self.failure, 1)

    def delta(self, epsilons: np.ndarray) -> np.ndarray:
        return self.by_direction(epsilons).max(axis=0)

    def epsilon(self, delta: float) -> float:
        def holds(epsilon: float) -> bool:
            return bool(self.delta(np.array([epsilon]))[0] <= delta)

        return 0.0 if holds(0.0) else bisect(holds, precision=1e-7) if holds(200.0) else math.inf


def unamplified(event: MinSepEvent, delta: float) -> GaussianProfile:
    """The profile if the record joined as often as it can."""
    longest = float(np.linalg.norm(event.diagonals, axis=0).max())
    total = longest * math.sqrt(math.ceil(event.steps / event.min_sep))
    return GaussianProfile(total / event.noise_multiplier if event.noise_multiplier else math.inf)


@functools.lru_cache(maxsize=16)
def account(event: Certifiable, delta: float, effort: float = 1.0) -> Certificate:
    """An `effort` of 1 allows about a minute of two cores."""
    columns = event.means if isinstance(event, AllocationEvent) else event.diagonals
    longest = np.linalg.norm(columns, axis=0).max()
    if not longest / _LARGEST_MU < event.noise_multiplier < 1e6:
        raise Refusal("it is unreliable at so extreme a noise multiplier")
    pair: pairs.DominatingPair
    if isinstance(event, AllocationEvent):
        epsilon = monte_carlo.estimate(event, delta)[0]
        pair = pairs.Bins(event, epsilon)
    else:
        epsilon, pair = 0.0, pairs.MinSep(event)
    failure = min(delta / 20, 1e-6)
    each = failure / (2 * (TRIES + 1))  # For each direction of each certificate.
    unit = math.exp(pairs.log_largest_term(pair.power, pair.log_bound, epsilon)) / delta
    allowed = effort * _WORK / pair.cost
    if (needed := max(1.5 * limits.overhead(each) * unit, _FEWEST)) > allowed:
        raise Refusal(
            f"it needs {needed:,.0f} draws at this delta, which upper_bounds.{NAME} = "
            f"{math.ceil(effort * needed / allowed):,} would allow, in about as many minutes"
        )
    wanted = unit * max(effort, 1) * (_PLAIN_HITS if pair.power == 1 else _TILTED_HITS)
    draws = int(min(max(wanted, _ADD_DRAWS), allowed))
    # Each noise has its own draws, so a calibration may choose one after seeing another's.
    seeds = np.random.SeedSequence(int(np.float64(event.noise_multiplier).view(np.uint64))).spawn(2)
    tallies = _drawn(lambda *given: limits.tally(*pair.tilted(*given)), draws, pair, seeds[0])
    absent = _drawn(pair.absent, min(_ADD_DRAWS, draws // 4), pair, seeds[1])
    remove = limits.Remove.of(pair, np.sum(tallies, axis=0), draws, each)
    found = Certificate(remove, limits.Add.of(np.concatenate(absent), each), failure, draws)
    if math.isinf(found.epsilon(delta)):
        raise Refusal("its draws certify no epsilon under 100 at this delta")
    return found


def _drawn(
    draw: Callable[[np.random.Generator, int], np.ndarray],
    count: int,
    pair: pairs.DominatingPair,
    seed: np.random.SeedSequence,
) -> list[np.ndarray]:
    """The results of `count` draws, in parts that do not depend on the number of cores."""
    size = max(8, int(_NUMBERS_AT_ONCE / pair.cost))
    sizes = [min(size, count - done) for done in range(0, count, size)]
    generators = map(randomness.generator, seed.spawn(len(sizes)))
    pool = ThreadPoolExecutor(loky.cpu_count())
    try:
        with threadpool_limits(1):
            return list(pool.map(draw, generators, sizes))
    finally:
        pool.shutdown(cancel_futures=True)


def least_noise(epsilon_at: Callable[[float], float], epsilon: float, noise: float) -> float | None:
    """The least of up to `TRIES` noises that reaches `epsilon`, by secants from the first."""
    tried: list[tuple[float, float]] = []
    for _ in range(TRIES):
        tried.append((noise, found := max(epsilon_at(noise), 1e-3 * epsilon)))
        if 0.975 * epsilon <= found <= epsilon or math.isinf(found):
            break
        slope = 2.0
        if len(tried) > 1 and (moved := math.log(noise / tried[-2][0])):
            slope = min(max(math.log(tried[-2][1] / found) / moved, 1), 5)
        noise *= (found / (0.988 * epsilon)) ** (1 / slope)
    return min((noise for noise, found in tried if found <= epsilon), default=None)
