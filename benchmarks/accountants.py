"""Time the balls-in-bins accountants, beside the same Renyi program in plain Python loops."""

import collections
import functools
import math
import time

import numpy as np
from training import best_times

from dpaudit.accountants import allocation
from dpaudit.accountants.allocation import orders
from dpaudit.recipes import loading
from dpaudit.recipes.experiment import Experiment
from dpaudit.tasks.settings import Supplied


def event_for(bins, strategy, bands):
    mechanism = {"sampling": "balls-in-bins", "batches_per_epoch": bins, "epochs": 2}
    mechanism |= {"strategy": strategy, "bands": bands, "noise_multiplier": 2.0}
    experiment = Experiment.of(loading.load({"mechanism": mechanism}).recipes[0], Supplied())
    return experiment.recipe.mechanism.event(experiment)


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


if __name__ == "__main__":
    print("| Accountant | Python loops (s) | dpaudit (s) | Ratio |\n|---|---|---|---|")
    for bins, strategy, bands, top in ((1000, "identity", 1, 64), (100, "bsr", 2, 16)):
        gram, began = event_for(bins, strategy, bands).gram, time.perf_counter()
        expected, peer = in_loops(gram, bands, top), time.perf_counter() - began
        program = functools.partial(orders.truncated_divergences, gram, bands, top)
        assert math.isclose(program()[-1], expected, rel_tol=1e-9)
        name, ours = f"Rényi: {bins:,} bins, {strategy}, orders to {top}", best_times(program)[0]
        print(f"| {name} | {peer:.2f} | {ours:.3f} | {peer / ours:.0f}x |")
    for strategy in ("bsr", "bisr"):
        composition = allocation.conditional_composition.__wrapped__
        (seconds,) = best_times(
            functools.partial(composition, event_for(100, strategy, 4), 1e-5), repeats=1
        )
        print(f"| Conditional composition: 100 bins, {strategy} | | {seconds:.1f} | |")
