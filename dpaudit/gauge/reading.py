"""What a gauge's weights showed: the winnings of bets on their signs, and how far they moved."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from dpaudit.core.events import GaussianEvent, NoiseSchedule
from dpaudit.estimators.apparent_noise import ApparentNoise
from dpaudit.gauge.design import Gauge

_FIRST, _GROWTH = 32, 1.25
_RIDGE, _LARGEST_BET = 1e-9, 30.0


@dataclass(frozen=True)
class Reading:
    gauge: Gauge
    winnings: float
    """In nats, of bets that are fair if the weights are independent of the signs."""
    shift: float
    """The mean movement along the signs, over its standard deviation."""
    agreeing: int
    """The final weights, over all runs, that are on their own sign's side."""
    moved: int
    """The weights that moved at all, and stayed finite."""
    evenness: float = 1.0
    """The part of the shift that unequal steps are declared to have left."""

    @classmethod
    def of(cls, gauge: Gauge, along: Sequence[np.ndarray], evenness: float = 1.0) -> "Reading":
        """From each run's final weights and any tallies [rows, weights], times their signs."""
        runs = np.nan_to_num(np.array([*map(np.atleast_2d, along)], float), posinf=0, neginf=0)
        runs /= np.maximum(abs(runs).max(2, keepdims=True), 1e-300)
        runs /= np.maximum(np.sqrt(np.square(runs).mean(2, keepdims=True)), 1e-300)
        rows = np.hstack(list(runs))[:, np.random.default_rng(0).permutation(gauge.total)]
        square = _fitted(rows.sum(1), rows @ rows.T, gauge.total)[1]
        shift = math.inf if square > 0.1 / _RIDGE else math.sqrt(square)
        agreeing = max(int((rows[0] > 0).sum()), int((rows[0] < 0).sum()))
        return cls(gauge, _winnings(rows), shift, agreeing, int(rows.any(0).sum()), evenness)

    @property
    def is_pruned(self) -> bool:
        """Whether so many weights are zero that their shift says little of the noise."""
        return self.moved < 0.995 * self.gauge.total

    @property
    def at_chance(self) -> bool:
        """Whether noise alone could have given this shift."""
        return self.shift * math.sqrt(self.gauge.total) < 4.5

    def expected(self, schedule: NoiseSchedule) -> float:
        """The shift that `schedule` implies."""
        return self.evenness * self.gauge.shift(schedule)

    def apparent_noise(self, event: GaussianEvent) -> ApparentNoise:
        """The noise multiplier, if the sampling rate and the steps are those of `event`."""
        unit = self.expected((GaussianEvent(1.0, event.steps, event.sample_rate),))
        shift = 0.0 if self.at_chance or self.is_pruned else self.shift
        return ApparentNoise(unit, shift, functools.partial(self._limits, (event,)))

    def _limits(self, schedule: NoiseSchedule, significance: float) -> tuple[float, float]:
        """Normal limits on the shift, combined with the error of the sampling."""
        shift, deviations = self.shift, -float(special.ndtri(significance))
        if math.isinf(shift):
            return shift, shift
        error = deviations * math.sqrt((1 + shift**2 / 2) / self.gauge.total)
        sampling = math.exp(deviations * self.gauge.sampling_error(schedule) / self.evenness)
        return (
            shift - math.hypot(error, shift * (1 - 1 / sampling)),
            shift + math.hypot(error, shift * (sampling - 1)),
        )


def _fitted(total: np.ndarray, products: np.ndarray, count: int) -> tuple[np.ndarray, float]:
    """The rows' best combination, as the log odds of a sign; and its squared shift, less chance."""
    mean = total / count
    covariance = products / count - np.outer(mean, mean) + _RIDGE * np.eye(len(mean))
    factors = np.linalg.solve(covariance, mean)
    fitted = float(factors @ mean)
    square = max(0.0, fitted - len(mean) / count)
    return 2 * factors * (square / fitted if square else 0), square


def _winnings(rows: np.ndarray) -> float:
    """Bet on the signs in blocks, each by what the earlier blocks' signs have taught."""
    total, products, won, start = np.zeros(len(rows)), np.zeros((len(rows),) * 2), 0.0, 0
    while start < rows.shape[1]:
        block = rows[:, start : max(_FIRST, round(start * _GROWTH))]
        if start:
            bets = np.clip(_fitted(total, products, start)[0] @ block, -_LARGEST_BET, _LARGEST_BET)
            won += float(np.sum(math.log(2) + special.log_expit(bets)))
        total, products = total + block.sum(1), products + block @ block.T
        start += block.shape[1]
    return won
