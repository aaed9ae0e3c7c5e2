"""What several test files need: the command line, and blocks to hand to a mechanism."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from dpaudit.canaries.gradient import LinearLosses
from dpaudit.core import randomness
from dpaudit.core.training import Block, Canary, Schedule

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "dpaudit"]


def cli(*words, **options):
    return subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, **options)


def cli_json(command, *words):
    done = cli(command, "--json", *words)
    assert done.returncode != 2, done.stderr
    return done.returncode, json.loads(done.stdout)


def sets(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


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
        **{"schedule": Schedule(), "stops": [steps]} | others,
    )


def final(mechanism, *args, **kwargs):
    """The last parameters [R, P] of a block trained by `mechanism`."""
    return list(mechanism.train(block(*args, mechanism.steps, **kwargs)))[-1].parameters
