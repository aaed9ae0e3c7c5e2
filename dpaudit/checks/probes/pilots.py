"""Probes with no coins. They observe the code, and test nothing."""

from typing import Any

import numpy as np

from dpaudit.checks.probes.architectures import Gates, Slope
from dpaudit.checks.probes.base import SIZES, Probe, Trial

_CELLS = 1024


class Pilot(Probe):
    """The same data in every run: canaries in half the weights, and only noise in the others."""

    name = "pilot"

    def run(self, trial: Trial) -> dict[str, Any]:
        count, model = min(trial.records, _CELLS), Gates.square(2 * _CELLS, watched=True)
        x = model.records(0, *model.places(count), SIZES[0])
        trained = trial.train(model, x, shuffled=False)
        cells = np.concatenate([np.zeros(0, int), *(batch.cells for batch in trained.batches)])
        return {
            "noise": trained.ours[0].ravel()[_CELLS:],
            "added": trained.added.size,
            "batches": np.array([batch.size for batch in trained.batches], int),
            "steps": len({batch.state for batch in trained.batches}),
            "uses": np.bincount(cells, minlength=count)[:count],
        }


class Blank(Probe):
    """No canary at all, which suits any kind of training."""

    name = "blank"

    def run(self, trial: Trial) -> dict[str, Any]:
        trained = trial.train(Slope(), np.zeros((0, Slope.features)))
        return {"noise": trained.ours[0].ravel(), "added": trained.added.size}


class Infinite(Probe):
    """An infinite feature, in so many records that some batch is sure to have one."""

    name = "infinite"

    def run(self, trial: Trial) -> dict[str, Any]:
        x = np.ones((min(trial.records, 100), Slope.features))
        x[:, 0] = np.inf
        return {"finite": np.isfinite(trial.train(Slope(), x).ours[0]).all()}


class Normalising(Probe):
    """A model with running statistics, which record the data if the code accepts them."""

    name = "normalising"

    def run(self, trial: Trial) -> dict[str, Any]:
        x = np.full((trial.records, Slope.features), 7.0)
        added = trial.train(Slope(normalised=True), x).added
        return {"recorded": added.size > 0 and added[0] > 0.5}
