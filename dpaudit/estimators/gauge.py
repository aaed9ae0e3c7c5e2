"""The gauge: an exact test of a DP-SGD claim on one final model.

N identical records push M added weights, each weight along a secret fair sign, with 1 / sqrt(M) of
the clip norm. Let n_t of them join step t, and let S be the sum of (n_t / sigma_t)^2. Even an
observer of every step and of every n_t guesses each sign right with probability Phi(sqrt(S / M)),
independently. So under any optimizer, the number of weights that end on their own side is
stochastically at most that binomial's. docs/gauge.md has the argument.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from dpaudit.core.events import GaussianEvent, Schedule
from dpaudit.estimators import sums
from dpaudit.estimators.apparent_noise import ApparentNoise
from dpaudit.estimators.claims import MARGIN
from dpaudit.estimators.clopper_pearson import upper_limit
from dpaudit.estimators.sums import Law

SHARPEST_SHIFT = 1.5
"""The shift of each weight, in deviations of its noise, at which counting signs is sharpest."""
PRUNED = (
    "Many of the gauge's weights are exactly zero or not finite, as after pruning or quantising, "
    "which hides how far they moved. Audit the weights from before that."
)
_CELLS = 4096
_FEWEST_ERRORS = 30  # With fewer weights on the wrong side, their number says little of the shift.


@dataclass(frozen=True)
class Gauge:
    """A gauge's size. Each of its `runs` has signs, noise and batches of its own."""

    records: int
    weights: int
    runs: int = 1
    share: float = 1.0
    """The part of a record's whole clip norm that its weights may take."""

    @classmethod
    def sized(cls, records: int, event: GaussianEvent, shift: float = SHARPEST_SHIFT) -> "Gauge":
        """The gauge of `records` whose weights would each move by about `shift` deviations."""
        return cls(records, max(16, round(_mean_squares(records, (event,)) / shift**2)))

    def shift(self, schedule: Schedule) -> float:
        """How far equal steps move each weight, in deviations of its noise."""
        pushes = self.records * sum(event.sample_rate * event.steps for event in schedule)
        variance = sum(event.noise_multiplier**2 * event.steps for event in schedule)
        return self.share * pushes / math.sqrt(self.weights * variance) if variance else math.inf

    def p_value(self, agreeing: int, schedule: Schedule) -> float:
        """The p-value of the claim `schedule`, if this many weights moved along their own sign."""
        return _null_law(self, schedule).tail(agreeing)

    def allowed(self, schedule: Schedule, significance: float) -> int:
        """The most agreeing weights that do not refute `schedule`."""
        law = _null_law(self, schedule)
        return int(min(law.values[law.tails() > significance][-1], self.runs * self.weights))

    def detectable_shift(self, schedule: Schedule, significance: float, lost: int = 0) -> float:
        """Estimate the least shift that would refute `schedule` with 80% power.

        `lost` weights are set to zero afterwards, and so disagree however far they moved.
        """
        total = self.runs * self.weights
        if (allowed := self.allowed(schedule, significance) + lost) + 1 >= total:
            return math.inf
        shift = critical = float(special.ndtri((allowed + 0.5) / total))
        for _ in range(3):
            shift = critical + MARGIN * self._error(min(shift, 6.0), schedule)
        return shift

    def rough_noise_ratio(self, event: GaussianEvent, significance: float) -> float:
        """The share of the noise that it would catch, by a quick normal approximation."""
        allowed = self.share * math.sqrt(_mean_squares(self.records, (event,)) / self.weights)
        if self.runs * self.weights * special.ndtr(-allowed) < _FEWEST_ERRORS:
            return 0.0
        margin = (MARGIN - special.ndtri(significance)) * self._error(allowed, (event,))
        return self.shift((event,)) / (allowed + margin)

    def sampling_error(self, schedule: Schedule) -> float:
        """The relative standard deviation of the number of times that its records are used."""
        mean = sum(event.sample_rate * event.steps for event in schedule)
        variance = sum(e.sample_rate * (1 - e.sample_rate) * e.steps for e in schedule)
        return math.sqrt(variance / (self.runs * self.records)) / mean

    def _error(self, shift: float, schedule: Schedule) -> float:
        """The standard error of a measured shift, from counting signs and from the sampling."""
        density = math.exp(-(shift**2) / 2) / math.sqrt(math.tau)
        variance = special.ndtr(shift) * special.ndtr(-shift) / (self.runs * self.weights)
        return math.hypot(math.sqrt(variance) / density, shift * self.sampling_error(schedule))


@dataclass(frozen=True)
class Reading:
    """What a gauge's weights showed after training."""

    gauge: Gauge
    agreeing: int
    """The weights, over all runs, that moved along their own sign."""
    moved: int
    """The weights that moved at all, and stayed finite."""
    moment_shift: float
    """The mean movement along the signs, over its standard deviation."""

    @classmethod
    def of(cls, gauge: Gauge, along: Sequence[np.ndarray]) -> "Reading":
        """From each run's movements [weights], times their signs. A zero or a NaN disagrees."""
        finite = np.nan_to_num(np.array(along, np.float64), posinf=0, neginf=0)
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            shifts = np.nan_to_num(finite.mean(1) / finite.std(1), posinf=np.inf, neginf=0)
        return cls(gauge, int((finite > 0).sum()), int((finite != 0).sum()), float(shifts.mean()))

    @property
    def total(self) -> int:
        return self.gauge.runs * self.gauge.weights

    @property
    def _saturated(self) -> bool:
        return self.total - self.agreeing < min(_FEWEST_ERRORS, self.total / 1000 + 1)

    @property
    def shift(self) -> float:
        """The estimated shift: by the signs, or by the moments once nearly all signs agree."""
        if self._saturated:
            return self.moment_shift
        return max(0.0, float(special.ndtri(self.agreeing / self.total)))

    @property
    def is_pruned(self) -> bool:
        """Whether so many weights are zero that the count says little of the noise."""
        return self.moved < 0.995 * self.total

    @property
    def at_chance(self) -> bool:
        """Whether fair coins could have given this many agreeing weights."""
        return bool(special.bdtrc(self.agreeing - 1, self.total, 0.5) > 1e-4)

    def apparent_noise(self, event: GaussianEvent) -> ApparentNoise:
        """The noise multiplier, if the sampling rate and the steps are those of `event`."""
        unit = self.gauge.shift((GaussianEvent(1.0, event.steps, event.sample_rate),))
        shift = 0.0 if self.at_chance or self.is_pruned else self.shift
        return ApparentNoise(unit, shift, functools.partial(self._limits, (event,)))

    def _limits(self, schedule: Schedule, significance: float) -> tuple[float, float]:
        """Clopper-Pearson limits on the shift, combined with the error of the sampling."""
        shift, deviations = self.shift, -float(special.ndtri(significance))
        if math.isinf(shift):
            return shift, shift
        if self._saturated:
            below = above = deviations * math.sqrt((1 + shift**2 / 2) / self.total)
        else:
            right = max(self.agreeing, self.total // 2)
            below = shift + special.ndtri(upper_limit(self.total - right, self.total, significance))
            above = special.ndtri(upper_limit(right, self.total, significance)) - shift
        sampling = math.exp(deviations * self.gauge.sampling_error(schedule))
        return (
            shift - math.hypot(below, shift * (1 - 1 / sampling)),
            shift + math.hypot(above, shift * (sampling - 1)),
        )


def _mean_squares(records: int, schedule: Schedule) -> float:
    """The mean of S."""
    return sum(
        event.steps
        * records
        * event.sample_rate
        * (1 + (records - 1) * event.sample_rate)
        / event.noise_multiplier**2
        for event in schedule
    )


def _binomial(trials: int, chance: float) -> Law:
    """The binomial law, without its tails beyond about nine deviations."""
    if chance in (0, 1):
        return Law(np.array([trials * chance]), np.ones(1))
    mean, reach = trials * chance, 9 * math.sqrt(trials * chance * (1 - chance)) + 30
    counts = np.arange(max(0, math.floor(mean - reach)), min(trials, math.ceil(mean + reach)) + 1)
    ratios = np.log((trials - counts[:-1]) / counts[1:]) + special.logit(chance)
    logs = np.append(0.0, np.cumsum(ratios))
    masses = np.exp(logs - logs.max())
    return Law(counts.astype(float), masses / masses.sum(), lost=1e-17)


@functools.lru_cache(maxsize=8)
def _null_law(gauge: Gauge, schedule: Schedule) -> Law:
    """The law of the number of signs that the best observer guesses right, over all runs."""
    if not all(event.noise_multiplier > 0 for event in schedule):
        return Law(np.array([float(gauge.runs * gauge.weights)]), np.ones(1))
    steps = []
    for event in schedule:
        joined = _binomial(gauge.records, event.sample_rate)
        squares = (joined.values / event.noise_multiplier) ** 2
        steps.append((Law(squares, joined.masses, joined.lost), event.steps))
    # With one noise multiplier every value lies on this grid. With several it needs to be finer.
    finest = max(event.noise_multiplier for event in schedule) ** -2
    total = sums.of_sum(steps, finest if len(schedule) == 1 else finest / 64).coarsened(_CELLS)
    chances = special.ndtr(gauge.share * np.sqrt(total.values / gauge.weights))
    masses = np.zeros(gauge.weights + 1)
    for mass, chance in zip(total.masses, chances, strict=True):
        right = _binomial(gauge.weights, float(chance))
        masses[int(right.values[0]) : int(right.values[-1]) + 1] += mass * right.masses
    (counts,) = np.nonzero(masses)
    one_run = Law(counts.astype(float), masses[counts], total.lost + 1e-15)
    return sums.of_sum([(one_run, gauge.runs)], 1.0)
