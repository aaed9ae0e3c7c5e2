"""The size of a gauge for a planned run. Its records and its weights are chosen together.

More weights always sharpen the test. More records even out the sampling, until they move each
weight so far that its sign is plain under any training, and proves nothing.
"""

from dataclasses import dataclass

import numpy as np

from dpaudit.core.errors import AuditError
from dpaudit.core.events import GaussianEvent
from dpaudit.gauge.design import Gauge

MOST_WEIGHTS = 1 << 23
_AIM, _ENOUGH = 0.9, 0.78  # The shares of the noise to catch, with few records and with any.
_FEW = 0.03
_NUMBERS, _USUAL_WEIGHTS = 1 << 26, 1 << 20  # A batch's per-record gradients, and the gauge alone.
_LEAST_SHIFT = 0.2  # Below it, more weights gain under 1%.


@dataclass(frozen=True)
class SizeLimits:
    """The user's limits, if any."""

    count: int | None = None
    """The exact number of records."""
    share: float | None = None
    """The most records, as a share of the data set."""
    weights: int | None = None

    def __post_init__(self) -> None:
        if self.count is not None and (self.count < 1 or self.share is not None):
            raise AuditError("count: give at least 1, and no budget beside it.")
        if self.share is not None and not 0 < self.share <= 1:
            raise AuditError(
                f"budget: give a share of the data set, such as 0.03 (got {self.share})."
            )
        if self.weights is not None and not 64 <= self.weights <= MOST_WEIGHTS:
            raise AuditError(f"max_weights: should be from 64 to {MOST_WEIGHTS:,}.")


def sharpest(
    plan: GaussianEvent, records: int, weights: int, alarm: float, runs: int = 1, share: float = 1
) -> dict[Gauge, float]:
    """Gauges of up to these sizes, by ascending records, each with the noise that it catches."""
    counts = np.unique(np.geomspace(1, records, 200).round().astype(int))
    gauges = (_of(plan, int(count), weights, runs, share) for count in counts)
    return {gauge: gauge.rough_noise_ratio((plan,), alarm) for gauge in gauges}


def _of(plan: GaussianEvent, count: int, most: int, runs: int, share: float) -> Gauge:
    joining = count * plan.sample_rate
    squares = plan.steps * joining * (joining + 1 - plan.sample_rate) / plan.noise_multiplier**2
    weights = max(1024, round(squares * (share / _LEAST_SHIFT) ** 2))
    return Gauge(count, min(most, weights), runs, share)


def for_plan(
    plan: GaussianEvent,
    records: int,
    trainable: int,
    budget: SizeLimits,
    share: float,
    alarm: float,
) -> Gauge:
    """The smallest gauge that meets its aim at the level `alarm`, or the best within the budget.

    `records` and `trainable` are the sizes of the data set and of the model, and `share` is the
    gauge's part of the clip norm.
    """
    batch = max(1, plan.sample_rate * (records + (budget.count or 0)))
    weights = budget.weights or min(max(trainable, int(_NUMBERS / batch)), _USUAL_WEIGHTS)
    if budget.count is not None:
        gauge = _of(plan, budget.count, weights, 1, share)
        if not budget.weights and gauge.shift((plan,)) > 0.7:  # It has no power without more.
            wanted = round(gauge.weights * (gauge.shift((plan,)) / 0.7) ** 2)
            if wanted > MOST_WEIGHTS:
                raise AuditError(
                    f"count: {budget.count:,} records would need {wanted:,} added weights, and the "
                    f"limit is {MOST_WEIGHTS:,}. Use fewer, or leave count out."
                )
            return Gauge(budget.count, wanted, share=share)
        return gauge
    few = max(1, int((budget.share or _FEW) * records))
    ratios = sharpest(plan, few, weights, alarm, share=share)
    aim = min(_AIM, 0.995 * max(ratios.values()))
    if aim < _ENOUGH and budget.share is None:
        ratios = sharpest(plan, max(records, 1000), weights, alarm, share=share)
        aim = min(_ENOUGH, 0.98 * max(ratios.values()))
    return next(gauge for gauge, ratio in ratios.items() if ratio >= aim)
