"""A short trial of an audit's training, to estimate how long all of it would take."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterable

import numpy as np

from dpaudit.adversaries.base import Setup
from dpaudit.core import randomness
from dpaudit.core.training import Release
from dpaudit.execution.progress import waiting
from dpaudit.game.blocks import Job, numbers_per_run, repeatable, runs_per_block
from dpaudit.recipes.experiment import Experiment

_TRIAL_SECONDS = 1.0
_MOST_SECONDS = 5.0  # For a trial with the adversary.
_SHADOWS = 8  # About how many models an adversary trains to prepare, if no key says.


def seconds_per_model(experiment: Experiment, progress: bool) -> float:
    """The time to train one model on one core, from a block trained for part of the steps.

    The canary and the attack take part only if preparing them would be quick.
    """
    mechanism, steps = experiment.recipe.mechanism, experiment.recipe.mechanism.steps
    seed = np.random.SeedSequence(0)
    with waiting("Preparing the model", progress), repeatable(seed):
        problem = experiment.task.problem
    runs, rng = runs_per_block(numbers_per_run(experiment)), randomness.generator(seed)

    with waiting("Timing a few steps", progress):
        stops = sorted({min(n, steps) for n in (1, 3, 7, 23)})
        with repeatable(seed):
            bare = Setup(problem, mechanism, experiment.schedule, 0, stops, rng).shadows(runs)
            each = _between_releases(bare) / runs
        adversary = experiment.recipe.adversary
        calibrates = getattr(adversary, "score", None) in ("lira", "classifier")
        shadows = getattr(adversary, "shadows" if calibrates else "simulations", _SHADOWS)
        preparing = shadows * steps + (adversary.pretraining or 0)
        if each * (preparing + 2 * runs * experiment.stops[0]) < _MOST_SECONDS:
            whole = functools.partial(_block, Job.of(experiment))
            each = _seconds_per_step(whole, experiment.stops) / runs
    return each * steps


def _between_releases(releases: Iterable[Release]) -> float:
    """The seconds of a step, from the first stretch after the start that is long enough to time."""
    done, began = 0, time.perf_counter()
    for release in releases:
        seconds = time.perf_counter() - began
        each = seconds / (release.steps - done)
        if seconds > (_TRIAL_SECONDS / 4 if done else _MOST_SECONDS):
            break
        done, began = release.steps, time.perf_counter()
    return each


def _block(job: Job, stop: int) -> None:
    dataclasses.replace(job, models=job.block_size, stops=[stop])(0)


def _seconds_per_step(train: Callable[[int], None], stops: Iterable[int]) -> float:
    """Train for each number of steps in turn, until one takes long enough to time."""
    first, *others = stops
    for index, stop in enumerate([first, first, *others]):  # The first call may compile.
        began = time.perf_counter()
        train(stop)
        if (seconds := time.perf_counter() - began) > (_TRIAL_SECONDS if index else _MOST_SECONDS):
            break
    return seconds / stop
