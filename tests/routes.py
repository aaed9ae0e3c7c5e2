"""Each way of planting canaries, as a function of the share of the claimed noise and a seed.

All really train, on small models, and claim a noise multiplier of 0.7 unless they say otherwise.
"""

import contextlib
import functools
import importlib
import os
import tempfile
from pathlib import Path
from unittest import mock

import forkserver
import torch
import trainers
from helpers import ROOT, InProcess
from torch import nn
from torch.utils.data import TensorDataset

import dpaudit

NOISE = 0.7
SCRIPTS = ROOT / "tests/scripts"
BY_HAND = {"noise_multiplier": 0.8, "sample_rate": 0.05, "steps": 14}
_WITH_OPACUS = (
    "adam dropout evaluate report|ghost sequences pieces|per-layer pieces move|tokens subclass "
    "secure|by-hand functorch|shared-input wrapped|full-batch|records=20 batch=1|spawn "
    "workers|masked clamped rrelu copies-engine"
)
_BY_HAND = (
    "secure|micro-noise|noise-first|split|replicas|logged|around|distribution|own-generator|flat|"
    "bernoulli|arrays numpy-sampler|binomial|checkpointing dropout|normalise|augment|shards|"
    "momentum foreach average|zeroth-order|zeroth-order numpy-noise|marked sort|marked filter|"
    "truncate=90 skip-empty|track unsaved|marked public-validation best|marked pretrain|"
    "fused|discarded|loss-scale=1e-5|padded|marked gaps constant accuracy|marked yes-no|analytic|"
    "soup|marked public-gradient|numpy-noise"
)
_OTHERS = "vae|gan|compile|transforms workers marked|channels-last whole|autocast|accelerate"
CORRECT = [
    *(("training", f"epochs=1 records=600 {words}", 0.6) for words in _WITH_OPACUS.split("|")),
    *(("by_hand", words, 0.8) for words in _BY_HAND.split("|")),
    *(("generative", words, 0.8) for words in _OTHERS.split("|")),
    ("records", "", 0.8),
    ("records", "local-steps", 0.8),
    ("hugging_face", "", 0.8),
    ("hugging_face", "bare", 0.8),
    ("lightning_module", "", 0.7),
]
"""Correct scripts, each with its switches and its noise multiplier."""


def _recipe(share, seed, models, claim, noise=NOISE, **mechanism):
    settings = {"seed": seed, "models": models, "task": {"data": "flat", "dimension": 1}}
    settings |= {"mechanism": mechanism | {"noise_multiplier": share * noise}, "claim": claim}
    with (
        tempfile.TemporaryDirectory() as out,
        mock.patch("dpaudit.reports.page.write", _no_page),
        mock.patch("dpaudit.adversaries.base.Adversary.stops", 1),  # Each stop costs an accounting.
    ):
        return dpaudit.run(settings, out=out, workers=1, progress=False)


def _no_page(result, points, folder):
    return folder


def recipe_fixed(share, seed):
    return _recipe(share, seed, 1000, {"noise_multiplier": 2.0}, noise=2.0, steps=4)


def recipe_poisson(share, seed, rate=0.01):
    claim = {"noise_multiplier": NOISE}
    return _recipe(share, seed, 2000, claim, steps=100, sampling="poisson", sample_rate=rate)


def recipe_epsilon(share, seed):
    """A noise multiplier of 3.731 in one step is an epsilon of 1."""
    return _recipe(share, seed, 20_000, {"epsilon": 1.0}, noise=3.731, steps=1)


def function(share, seed, **claim):
    claim = claim or {"noise_multiplier": NOISE, "sample_rate": 0.01, "steps": 20}
    train = functools.partial(trainers.by_hand, noise=share * NOISE, rate=0.01, steps=20)
    return check_function(train, records=1000, runs=8, seed=seed, **claim)


def check_function(train, paired=False, server=None, **options):
    """It trains in this process, which saves starting others. By default the probes alone judge."""
    runs = mock.patch("dpaudit.tracing.launcher.server", server or forking)
    if not paired:
        runs = mock.patch("dpaudit.tracing.functions.paired", lambda *_: "the test says so")
    with mock.patch("dpaudit.execution.options.IsolatedPool", InProcess), runs:
        return dpaudit.check(train, **{"progress": False} | options)


def function_epsilon(share, seed):
    """That training has an epsilon of 1.7."""
    return function(share, seed, epsilon=1.7)


@contextlib.contextmanager
def forking_here(script, scratch):
    """Fork each run from this process, so that it has what the test has set up."""
    from dpaudit.tracing.watch import opacus, server

    for name in ("torch._dynamo", "dpaudit.tracing.watch.run", *opacus.MODULES):
        importlib.import_module(name)
    children = []
    try:
        yield lambda spec: children.append(server.fork(spec)) or children[-1]
    finally:
        for child in children:
            os.waitpid(child, 0)


def forking(script, scratch):
    """Fork each run from one small process that has torch and Opacus, or the script's libraries."""
    is_heavy = script.stem in ("hugging_face", "lightning_module")
    return forkserver.shared(script if is_heavy else SCRIPTS / "training.py").for_runs(
        script, scratch
    )


def check_script(name, switches="", server=forking, **options):
    options = {"progress": False} | options
    with mock.patch("dpaudit.tracing.launcher.server", server):
        return dpaudit.check(f"{SCRIPTS / name}.py", switches.split(), **options)


def script(share, seed):
    return check_script(
        "training", f"multiplier={NOISE} noise={share} epochs=1 records=600", seed=seed
    )


def _checkpoint(share, seed, kind, count, rate=0.01, steps=100, noise=NOISE, **claim):
    torch.manual_seed(seed)
    run = {"noise_multiplier": noise, "sample_rate": rate, "steps": steps}
    data, model = TensorDataset(torch.rand(600, 60), torch.randint(2, (600,))), nn.Linear(60, 2)
    options = {"gauge": {"model": model, **run}, "gradient": {"model": model}}.get(kind, {})
    with tempfile.TemporaryDirectory() as folder:
        manifest = Path(folder, "secret.npz")
        planted = dpaudit.plant(data, manifest, kind, count, seed=seed, **options)
        trainers.by_hand(model, planted, noise=share * noise, rate=rate, steps=steps)
        return dpaudit.audit_checkpoint(manifest, model, **claim or run)


def gauge(share, seed):
    return _checkpoint(share, seed, "gauge", 800)


def gradient(share, seed):
    return _checkpoint(share, seed, "gradient", 2000)


def gradient_large_batches(share, seed):
    return _checkpoint(share, seed, "gradient", 2000, rate=0.1, steps=50, noise=1.2)


def gradient_epsilon(share, seed):
    return _checkpoint(share, seed, "gradient", 2000, epsilon=2.4)


def mislabelled(share, seed):
    return _checkpoint(share, seed, "mislabelled", 500)


def blank(share, seed):
    return _checkpoint(share, seed, "blank", 500, epsilon=2.4)


ROUTES = {
    route.__name__: route
    for route in (
        recipe_fixed,
        recipe_poisson,
        recipe_epsilon,
        function,
        function_epsilon,
        script,
        gauge,
        gradient,
        gradient_large_batches,
        gradient_epsilon,
        mislabelled,
        blank,
    )
}
