"""What several test files need: the command line, loaded recipes, and blocks for a mechanism."""

import json
import math
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import forkserver
import numpy as np
import pytest
import torch

import dpaudit
from dpaudit import AuditError
from dpaudit.canaries.gradient import LinearLosses
from dpaudit.core import randomness
from dpaudit.core.training import Block, Canary, InsertionSchedule
from dpaudit.estimators.fixed_threshold import FixedThreshold
from dpaudit.estimators.samples import sample_of
from dpaudit.execution.executor import Executor, Failure
from dpaudit.game.blocks import Job
from dpaudit.recipes import loading
from dpaudit.recipes.experiment import Experiment
from dpaudit.tasks.settings import Supplied

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "dpaudit"]
SURE = 1 - 1e-4  # A valid bound at this confidence exceeds the truth at one seed in 10,000.
BOUNDS = ("epsilon_lower", "epsilon_clopper_pearson", "mu_lower", "epsilon_gaussian")
BALLS_IN_BINS = ROOT / "attacks/balls-in-bins.toml"
# Sixteen full batches at a noise multiplier of 2 allow a mu of 2.
CLIPBKD = {
    "models": 1500,
    "task": {"model": "linear", "records": 200},
    "mechanism": {"steps": 16, "sample_rate": 1.0, "noise_multiplier": 2.0, "learning_rate": 4.0},
    "adversary": {"name": "clipbkd"},
}


class InProcess(Executor):
    """A sandbox that is none, which saves starting two processes for every check."""

    side_by_side = True

    def __init__(self, prepare, size, timeout):
        self.serve, self.timeout = prepare(), timeout

    def restart(self):
        pass

    def map(self, calls, timeout=None):
        for call in calls:
            try:
                yield call, self.serve(call)
            except AuditError as error:
                yield call, Failure(str(error))


def cli(*words):
    return forkserver.command(list(map(str, words)))


def fresh_cli(*words, **options):
    """The command in a new interpreter, as a user starts it."""
    return subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, **options)


def cli_json(command, *words):
    done = cli(command, "--json", *words)
    assert done.returncode != 2, done.stderr
    return done.returncode, json.loads(done.stdout)


def assert_kept(stored, opened, path="result"):
    """Every stored value is in `opened`, whose tables may have further keys."""
    if isinstance(stored, dict):
        assert isinstance(opened, dict) and stored.keys() <= opened.keys(), path
        for key, value in stored.items():
            assert_kept(value, opened[key], f"{path}.{key}")
    elif isinstance(stored, list):
        assert isinstance(opened, list) and len(opened) == len(stored), path
        for index, value in enumerate(stored):
            assert_kept(value, opened[index], f"{path}[{index}]")
    else:
        assert opened == stored, path


def sets(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def experiment_for(recipe, settings=None, **supplied):
    """The experiment of a recipe that is not a sweep. `supplied` are objects, as `run` takes."""
    return Experiment.of(loading.load(recipe, settings).recipes[0], Supplied(**supplied))


def job_for(recipe, settings=None, **supplied):
    """That experiment's job, which trains and scores a block when called with its index."""
    return Job.of(experiment_for(recipe, settings, **supplied))


def bins_settings(strategy, bands, bins, epochs, noise, **others):
    values = {"strategy": strategy, "bands": bands, "batches_per_epoch": bins, "epochs": epochs}
    return {"mechanism": values | {"noise_multiplier": noise} | others, "task.data": "quadratic"}


def bins_mechanism(*values, **others):
    """The matrix mechanism with these `bins_settings`, and its privacy event."""
    experiment = experiment_for(BALLS_IN_BINS, bins_settings(*values, **others))
    return experiment.recipe.mechanism, experiment.recipe.mechanism.event(experiment).releases


def toy(records=200):
    inputs = torch.randn(records, 4, generator=torch.Generator().manual_seed(0))
    return inputs, (inputs[:, 0] > 0).long()


def write_cifar(folder, each):
    """Five binary files of `each` random pictures, and their records."""
    records = np.random.default_rng(0).integers(256, size=(5, each, 3073), dtype=np.uint8)
    records[..., 0] %= 10
    Path(folder).mkdir(parents=True)
    for number, some in enumerate(records, 1):
        some.tofile(Path(folder, f"data_batch_{number}.bin"))
    return records.reshape(-1, 3073)


def gaussians(seed, size, mu=1.0):
    """The scores of members and of non-members."""
    return np.random.default_rng(seed).normal([[mu], [0]], size=(2, size))


def bounds(*args, **options):
    """The four lower bounds of `dpaudit.estimate`."""
    result = dpaudit.estimate(*args, **options)
    return np.array([getattr(result, name) for name in BOUNDS])


def sure(result, copies=1):
    """A result's `mu_lower` and `epsilon_lower` at the confidence `SURE`, from the same scores.

    Compare these with the truth, which a 95% bound may exceed at one seed in twenty. The result's
    own bounds must be what the same estimators give at its own confidence.
    """
    shape = (result.models, result.canaries)
    sample = sample_of(result.scores.reshape(shape), result.member.reshape(shape), copies)
    if "mu_at_threshold" in result.estimates:
        sample = FixedThreshold(sample.ranking, threshold=result.clopper_pearson.threshold)

    def at(confidence):
        return {
            "mu_lower": sample.mu_lower(1 - confidence),
            "epsilon_lower": sample.epsilon_lower(result.delta, 1 - confidence),
        }

    own = {"mu_lower": result.mu_lower, "epsilon_lower": result.epsilon_lower}
    assert own == pytest.approx(at(result.confidence))
    return SimpleNamespace(**at(SURE))


def standard_error(mu, models):
    """About the standard error of mu as estimated from the AUC of Gaussian scores."""
    return 2.05 * math.sqrt((1 + mu**2 / 8) / models)


def rng(seed):
    return randomness.generator(np.random.SeedSequence(seed))


def flat(records, dimension, dtype=torch.float32):
    """Records whose loss is zero everywhere."""
    return LinearLosses(torch.zeros(records, dimension, dtype=dtype))


def block(start, shared, steps, canary=None, weights=None, runs=1, seed=0, **others):
    return Block(
        start=start,
        shared=shared,
        canary=Canary(flat(1, len(start), start.dtype) if canary is None else canary),
        weights=np.zeros((runs, 1, 1)) if weights is None else np.asarray(weights, dtype=float),
        public=rng(1000),
        private=rng(seed),
        **{"schedule": InsertionSchedule(), "stops": [steps]} | others,
    )


def final(mechanism, *args, **kwargs):
    """The last parameters [R, P] of a block trained by `mechanism`."""
    return list(mechanism.train(block(*args, mechanism.steps, **kwargs)))[-1].parameters
