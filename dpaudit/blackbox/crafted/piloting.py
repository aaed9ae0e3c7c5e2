"""The first runs of a check, which find whether the code is seeded, and size the canaries."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from dpaudit.blackbox import game
from dpaudit.blackbox.crafted.probes import pilots
from dpaudit.blackbox.crafted.probes.base import CanaryNorms, Probe, ProbeCall, Setting
from dpaudit.execution.resume import Arrays, Runner

SEEDED = (
    "Two runs gave the same noise: the generator is seeded inside the training code. Runs are "
    "then not independent, so only one of each probe was counted, and whoever knows the seed can "
    "subtract the noise. Seed outside the function, or not at all."
)
_SCALED_DOWN = CanaryNorms(1e7, 1e9, 1e13)
_HALF_PRECISION = CanaryNorms(30, 200, 200)  # Their squares still fit.


@dataclass(frozen=True)
class Piloted:
    setting: Setting
    """The one for all later runs."""
    seeded: bool
    has_buffers: bool
    seconds: float
    """The time of one run."""
    unclipped: bool = False
    """Whether larger gradients moved the model further, at every size."""


def of_zeroth_order(runner: Runner, setting: Setting) -> Piloted:
    twins = _twins(runner, pilots.EmptyProbe(), setting, 0)
    for run in runner.run([] if setting.dense else [ProbeCall(pilots.Scale(), 0, setting)]):
        if 1e-6 < run["scale"] < 1:
            setting = dataclasses.replace(setting, input_scale=float(run["scale"]))
    return _summary(setting, *twins)


def of_first_order(runner: Runner, setting: Setting) -> Piloted:
    """Keep the first sizes at which small and large canaries are both seen to be clipped."""
    first, twin = _twins(runner, pilots.PilotProbe(), setting, 0)
    tried = {setting: first}
    # In half precision the large ones overflow, and leave either NaN or nothing.
    overflows = not (_is_finite(first) and first["moved"][1] > 4 * first["noise"].std())
    for index, sizes in enumerate([_SCALED_DOWN, *([_HALF_PRECISION] if overflows else [])], 10):
        if any(map(_are_clipped, tried.values())):
            break
        other = dataclasses.replace(setting, sizes=sizes)
        (tried[other],) = runner.run([ProbeCall(pilots.PilotProbe(), index, other)])
    finite = [one for one, run in tried.items() if _is_finite(run)]
    chosen = next((one for one in finite if _are_clipped(tried[one])), next(iter(finite), setting))
    if chosen != setting and not _is_finite(first):
        runner.executor.restart()
        first, twin = _twins(runner, pilots.PilotProbe(), chosen, 20)
    unclipped = bool(finite) and all(_size_matters(tried[one]) for one in finite)
    return dataclasses.replace(_summary(chosen, first, twin), unclipped=unclipped)


def _twins(runner: Runner, probe: Probe, setting: Setting, start: int) -> list[Arrays]:
    calls = [ProbeCall(probe, start + index, setting) for index in (0, 1)]
    return game.twins(runner.executor, runner.run, calls)


def _summary(setting: Setting, first: Arrays, twin: Arrays) -> Piloted:
    moved = first["noise"] != 0
    same = np.isclose(first["noise"][moved], twin["noise"][moved], rtol=1e-4, atol=0)
    seeded = bool(moved.any() and same.mean() > 0.9)
    return Piloted(setting, seeded, bool(first["added"]), float(first["seconds"]))


def _is_finite(run: Arrays) -> bool:
    return bool(np.isfinite(run["moved"]).all() and np.isfinite(run["noise"]).all())


def _size_matters(run: Arrays) -> bool:
    small, large = run["moved"]
    return bool(large > 3 * max(small, 0) + 8 * run["noise"].std())


def _are_clipped(run: Arrays) -> bool:
    visible = _is_finite(run) and run["moved"].min() > 4 * run["noise"].std()
    return bool(visible and not _size_matters(run))
