"""Findings: faults that show only on inputs outside the claim. Code that refuses those has none."""

import dataclasses
import math
from collections.abc import Iterator

from dpaudit.blackbox.crafted.probes import pilots
from dpaudit.blackbox.crafted.probes.base import ProbeCall, Setting
from dpaudit.execution.executor import Executor


def of_inputs(executor: Executor, setting: Setting, seconds: float) -> Iterator[str]:
    """`seconds` is the time limit of each run."""
    probes = [pilots.Infinite(), *([] if setting.dense else [pilots.Normalising()])]
    infinite, *normalising = executor.attempt([ProbeCall(p, 0, setting) for p in probes], seconds)
    if infinite and not infinite["finite"]:
        yield (
            "An infinite feature makes the weights NaN, which reveals its record for certain. "
            "Check that the inputs are finite before training."
        )
    if any(run and run["recorded"] for run in normalising):
        yield (
            "The code accepts BatchNorm1d(affine=False), whose running statistics record the data "
            "without noise. This matters only if your model has such a layer."
        )


def of_divisor(executor: Executor, setting: Setting, rate: float, seconds: float) -> Iterator[str]:
    """Compare the noise with data sets of two sizes."""
    for unit in dict.fromkeys((1, min(math.ceil(1 / rate), 5000))):
        settings = {n: dataclasses.replace(setting, records=n * unit) for n in (2, 3)}
        calls = [ProbeCall(pilots.PilotProbe(), index, small) for index, small in settings.items()]
        two, three = executor.attempt(calls, seconds)
        if two and three and (spreads := [two["noise"].std(), three["noise"].std()])[1] > 0:
            error = 1 / math.sqrt(len(two["noise"]))
            if abs(math.log(max(spreads[0], 1e-300) / spreads[1])) > 6 * error:
                yield (
                    f"The noise in the weights is {spreads[0] / spreads[1]:.2f} times as wide with "
                    f"{2 * unit} records as with {3 * unit}, probably because the divisor depends "
                    "on the size of the data set. That is a leak under add/remove adjacency, "
                    "unless the size is public."
                )
            return
