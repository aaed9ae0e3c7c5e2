"""The balls-in-bins accountants: their tightness, their cost, and a peer in plain Python loops."""

import collections
import contextlib
import functools
import math
import resource
import time

import numpy as np
from training import best_times

from dpaudit.accountants import ACCOUNTANTS, certified
from dpaudit.accountants.allocation import monte_carlo, orders
from dpaudit.core.errors import Refusal
from dpaudit.core.rounding import up
from dpaudit.recipes import loading
from dpaudit.recipes.experiment import Experiment
from dpaudit.tasks.settings import Supplied

SETTINGS = [  # Bins, strategy, bands, epochs, noise multiplier.
    (100, "identity", 1, 1, 1.0),
    (1000, "identity", 1, 1, 1.0),
    (100, "bsr", 4, 1, 1.0),
    (100, "bsr", 4, 1, 2.0),
    (100, "bsr", 16, 1, 2.0),
    (100, "bisr", 4, 4, 4.0),
    (1000, "bsr", 4, 1, 1.0),
    (1000, "identity", 1, 10, 2.0),
    (1000, "bsr", 4, 10, 2.0),
    (1000, "bisr", 4, 10, 4.0),
]


def event_for(bins, strategy, bands, epochs=2, noise=2.0):
    mechanism = {"sampling": "balls-in-bins", "batches_per_epoch": bins, "epochs": epochs}
    mechanism |= {"strategy": strategy, "bands": bands, "noise_multiplier": noise}
    experiment = Experiment.of(loading.load({"mechanism": mechanism}).recipes[0], Supplied())
    return experiment.recipe.mechanism.event(experiment).releases


def in_loops(gram, bands, top):
    """For one or two bands. A state is (balls so far, the first bin's, the latest bin's)."""
    g, states = gram.tolist(), {(0, 0, 0): 0.0}
    for i, row in enumerate(g):
        following = collections.defaultdict(lambda: -math.inf)
        for (total, first, latest), weight in states.items():
            pull = row[i - 1] * latest + (row[0] * first if i == len(g) - 1 else 0)
            for c in range(top - total + 1):
                key = (total + c, first if i else c, c) if bands == 2 else (total + c, 0, 0)
                term = weight + row[i] * c * (c - 1) / 2 - math.lgamma(c + 1) + c * pull
                following[key] = np.logaddexp(following[key], term)
        states = following
    last = np.logaddexp.reduce([weight for key, weight in states.items() if key[0] == top])
    return (last + math.lgamma(top + 1) - top * math.log(len(g))) / (top - 1)


def tightness():
    print("| Bins, strategy, bands, epochs, noise | `allocation_pld` | Best of the others ", end="")
    print("| Certified | Estimate | Certified over it | Seconds: without, certified |")
    print("|---|---|---|---|---|---|---|")
    for setting in SETTINGS:
        event, found, seconds = event_for(*setting), {}, []
        for name, accountant in ACCOUNTANTS[type(event)].items():
            began = time.perf_counter()
            with contextlib.suppress(Refusal):
                found[name] = accountant(event, 1e-5).epsilon(1e-5)
            seconds.append(time.perf_counter() - began)
        del found["best_per_direction"]
        ours, began = found.pop("allocation_pld"), time.perf_counter()
        best = certified.account(event, 1e-5).epsilon(1e-5)
        truth = monte_carlo.estimate(event, 1e-5)[0]
        print(
            f"| {', '.join(map(str, setting))} | {up(ours)} | {up(min(found.values()))} "
            f"| {up(best)} | {truth:.3f} | {best / truth:.2f} "
            f"| {sum(seconds):.0f}, {time.perf_counter() - began:.0f} |",
            flush=True,
        )
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB\n")


def speed():
    print("| Accountant | Python loops (s) | dpaudit (s) | Ratio |\n|---|---|---|---|")
    for bins, strategy, bands, top in ((1000, "identity", 1, 64), (100, "bsr", 2, 16)):
        gram, began = event_for(bins, strategy, bands).gram, time.perf_counter()
        expected, peer = in_loops(gram, bands, top), time.perf_counter() - began
        program = functools.partial(orders.truncated_divergences, gram, bands, top)
        assert math.isclose(program()[-1], expected, rel_tol=1e-9)
        name, ours = f"Rényi: {bins:,} bins, {strategy}, orders to {top}", best_times(program)[0]
        print(f"| {name} | {peer:.2f} | {ours:.3f} | {peer / ours:.0f}x |")


if __name__ == "__main__":
    tightness()
    speed()
