import functools
import gc
import os
import random

import forkserver
import numpy as np
import pytest
import torch

import dpaudit
from dpaudit import accountants

torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"  # For the commands that tests start.
forkserver.use_plain_fonts()
gc.set_threshold(20_000)  # Each full collection walks through all of torch.

# Many tests make the same few claims.
accountants.account = functools.lru_cache(maxsize=64)(accountants.account.__wrapped__)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        marker = item.get_closest_marker("slow_except")
        if marker and not any(words in item.name for words in marker.args):
            item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _own_seed(request, monkeypatch):
    """No test depends on which ran before it. Set TEST_SEED to try them all on other draws."""
    random.seed(f"{os.environ.get('TEST_SEED', 0)} {request.node.nodeid}")
    np.random.seed(random.getrandbits(32))  # noqa: NPY002
    torch.manual_seed(random.getrandbits(63))
    # `secrets` reads this, and so does a generator of NumPy's that is given no seed.
    monkeypatch.setattr(random, "_urandom", random.Random(random.getrandbits(63)).randbytes)


@pytest.fixture
def audit(monkeypatch, request):
    """`dpaudit.run` on a small recipe, without the figures and most stops, which take its time."""
    monkeypatch.setattr("dpaudit.reports.page.write", lambda result, points, folder: folder)
    if not request.node.get_closest_marker("every_stop"):
        monkeypatch.setattr("dpaudit.adversaries.base.Adversary.stops", 2)

    def run(settings=None, recipe=None, **options):
        small = {"models": 200, "mechanism.steps": 4, "mechanism.noise_multiplier": 2.0}
        recipe = small if recipe is None else recipe
        return dpaudit.run(recipe, settings, **{"workers": 1, "progress": False} | options)

    return run
