"""The size of a gauge for a planned run: enough power, for few records and little memory."""

import dataclasses
import math

import numpy as np

from dpaudit.core.errors import AuditError
from dpaudit.core.events import GaussianEvent
from dpaudit.estimators.gauge import SHARPEST_SHIFT, Gauge

MOST_WEIGHTS = 1 << 22
_AIM, _ENOUGH = 0.885, 0.82  # The shares of the noise to catch, with few records and with any.
_FEW = 0.05  # The share of the data set that may be added for the higher aim.
_NUMBERS = 1 << 25  # The gauge's per-record gradients of one batch, beyond which it is narrowed.
_WIDEST_SHIFT = 2.0  # Any more would leave no room for a plan that is off.


def for_plan(
    plan: GaussianEvent, records: int, trainable: int, count: int | None, share: float, alarm: float
) -> Gauge:
    """The gauge of `count` records, or else the smallest that meets its aim at the level `alarm`.

    `records` and `trainable` are the sizes of the data set and of the model, and `share` is the
    gauge's part of the clip norm.
    """

    def of(count: int) -> Gauge:
        batch = plan.sample_rate * (records + count)
        affordable = min(max(trainable, int(_NUMBERS / batch)), MOST_WEIGHTS)
        fewest, best = (
            Gauge.sized(count, plan, shift / share).weights
            for shift in (_WIDEST_SHIFT, SHARPEST_SHIFT)
        )
        return Gauge(count, min(best, max(fewest, affordable)), share=share)

    if count is not None:
        if (gauge := of(count)).weights > MOST_WEIGHTS:
            raise AuditError(
                f"count: {count:,} records would need {gauge.weights:,} added weights, and the "
                f"limit is {MOST_WEIGHTS:,}. Use fewer, or leave count out."
            )
        return gauge
    counts = np.unique(np.geomspace(1, max(records, 1000), 400).round().astype(int))
    gauges = [of(int(count)) for count in counts]
    gauges = [dataclasses.replace(g, weights=min(g.weights, MOST_WEIGHTS)) for g in gauges]
    ratios = {gauge: gauge.rough_noise_ratio(plan, alarm) for gauge in gauges}
    for gauge, ratio in ratios.items():
        if ratio >= (_AIM if gauge.records < math.floor(0.98 * _FEW * records) else _ENOUGH):
            return gauge
    return max(ratios, key=ratios.__getitem__)
