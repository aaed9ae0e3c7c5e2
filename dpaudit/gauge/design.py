"""A gauge's size, and what a claim of DP-SGD allows it to reveal of its signs.

N identical records push M weights. Let n_t of them join step t, and let S be the sum of
(n_t / sigma_t)^2. Given the n_t, adding the records is sqrt(S)-Gaussian-DP, however the training
adapts. That limits what can be won by betting on the signs. docs/proofs/gauge.md has the argument.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

from dpaudit.core.events import NoiseSchedule
from dpaudit.estimators import sums
from dpaudit.estimators.claims import MARGIN
from dpaudit.estimators.sums import Law

_CELLS = 4096


@dataclass(frozen=True)
class Gauge:
    """Each of its `runs` has signs, noise and batches of its own."""

    records: int
    weights: int
    runs: int = 1
    share: float = 1.0
    """The part of a record's whole clip norm that its weights may take."""

    @property
    def total(self) -> int:
        return self.runs * self.weights

    def shift(self, schedule: NoiseSchedule) -> float:
        """How far equal steps move each weight, in deviations of its noise."""
        pushes = self.records * sum(event.sample_rate * event.steps for event in schedule)
        variance = sum(event.noise_multiplier**2 * event.steps for event in schedule)
        return self.share * pushes / math.sqrt(self.weights * variance) if variance else math.inf

    def sampling_error(self, schedule: NoiseSchedule) -> float:
        """The relative standard deviation of the number of times that its records are used."""
        mean = sum(event.sample_rate * event.steps for event in schedule)
        variance = sum(e.sample_rate * (1 - e.sample_rate) * e.steps for e in schedule)
        return math.sqrt(variance / (self.runs * self.records)) / mean

    def p_value(self, winnings: float, schedule: NoiseSchedule) -> float:
        """The p-value of the claim `schedule`, if fair bets on the signs won this many nats."""
        if winnings <= 0 or not all(event.noise_multiplier > 0 for event in schedule):
            return 1.0
        law = _law(self.records, self.runs, schedule)
        chances = special.ndtr(self.share * np.sqrt(law.values) + special.ndtri_exp(-winnings))
        return min(1.0, float(law.masses @ chances) + law.lost)

    def allowed(self, schedule: NoiseSchedule, significance: float) -> float:
        """The winnings that refute `schedule`."""
        most = self.total * math.log(2)
        if self.p_value(most, schedule) > significance:
            return math.inf
        return optimize.brentq(lambda won: self.p_value(won, schedule) - significance, 0, most)

    def detectable_shift(self, schedule: NoiseSchedule, significance: float) -> float:
        """Estimate the least shift that would refute `schedule` with 80% power."""
        return self._shift_to_win(self.allowed(schedule, significance), schedule)

    def rough_noise_ratio(self, schedule: NoiseSchedule, significance: float) -> float:
        """The share of the noise that it would catch, by a quick normal approximation."""
        mean = variance = 0.0
        for event in schedule:
            joining, count = self.records * event.sample_rate, self.runs * event.steps
            spread, unit = joining * (1 - event.sample_rate), event.noise_multiplier / self.share
            mean += count * (joining**2 + spread) / unit**2
            variance += count * spread * (4 * joining**2 + 6 * joining + 1) / unit**4
        reach = math.sqrt(mean) - special.ndtri(significance) * math.sqrt(1 + variance / mean / 4)
        return self.shift(schedule) / self._shift_to_win(-special.log_ndtr(-reach), schedule)

    def _shift_to_win(self, winnings: float, schedule: NoiseSchedule) -> float:
        """The bets are learnt as they are placed, which costs a few nats."""
        shifts, means, errors = _winnings()
        each = (winnings + 1.5 * math.log(self.total)) / self.total
        if each >= means[-1]:
            return math.inf
        shift = float(np.interp(math.sqrt(each), np.sqrt(means), shifts))
        error = np.interp(shift, shifts, errors) / math.sqrt(self.total)
        return shift + MARGIN * math.hypot(error, shift * self.sampling_error(schedule))


@functools.cache
def _winnings() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Shifts; what the best bet on one weight wins at each; and its deviation, as a shift."""
    shifts = np.linspace(1e-3, 3, 600)
    noise, masses = np.polynomial.hermite_e.hermegauss(80)
    won = math.log(2) + special.log_expit(2 * shifts[:, None] * (shifts[:, None] + noise))
    means, squares = (values @ masses / masses.sum() for values in (won, won**2))
    return shifts, means, np.sqrt(squares - means**2) / np.gradient(means, shifts, edge_order=2)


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
def _law(records: int, runs: int, schedule: NoiseSchedule) -> Law:
    """The law of S, summed over the runs, and rounded up."""
    steps = []
    for event in schedule:
        joined = _binomial(records, event.sample_rate)
        squares = (joined.values / event.noise_multiplier) ** 2
        steps.append((Law(squares, joined.masses, joined.lost), runs * event.steps))
    # With one noise multiplier every value lies on this grid. With several it needs to be finer.
    finest = max(event.noise_multiplier for event in schedule) ** -2
    return sums.of_sum(steps, finest if len(schedule) == 1 else finest / 64).coarsened(_CELLS)
