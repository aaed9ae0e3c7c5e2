"""Probes with no coins. They observe the code, and test nothing."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpaudit.checks.probes.architectures import Gates, Slope, Watched
from dpaudit.checks.probes.base import Probe, SeenBatch, Trial

_FOLLOWED = 1024  # The records whose uses are kept.


class Pilot(Probe):
    """The same data in every run: small canaries on one weight, and large ones on another."""

    name = "pilot"

    def run(self, trial: Trial) -> dict[str, Any]:
        model, sizes = Gates(1, 34, 34), trial.setting.sizes
        which = np.arange(min(trial.setting.records, 1024)) % 2
        x = model.records(0, which, which, np.where(which, sizes.large, sizes.small))
        trained = trial.train(model, x, shuffled=False)
        weights = trained.ours[0]
        return {
            "moved": weights.diagonal()[:2],
            "noise": weights[2:, 2:].ravel(),
            "added": trained.added.size,
        }


class Blank(Probe):
    """No canary at all, which suits any kind of training."""

    name = "blank"

    def run(self, trial: Trial) -> dict[str, Any]:
        trained = trial.train(Slope(), np.zeros((0, Slope.features)))
        return {"noise": trained.ours[0].ravel(), "added": trained.added.size}


class Start(Probe):
    """Parameters that are far from zero. Code that draws its own would pass those off as noise."""

    name = "start"

    def run(self, trial: Trial) -> dict[str, Any]:
        model = Gates(1, 24, 24)
        signs = np.outer(*trial.rng.choice([-1.0, 1.0], (2, 24)))
        final = trial.train(model, np.zeros((0, model.features)), start=1e4 * signs).ours[0]
        return {"kept": np.mean(final * signs > 0) > 0.6}


@dataclass
class _Step:
    indices: np.ndarray
    moved: float
    passes: int = 1


@dataclass(frozen=True)
class Watch(Probe):
    """Records that the model can tell apart, so that it can say which each step used."""

    name = "watch"
    first_order: bool

    def run(self, trial: Trial) -> dict[str, Any]:
        model, records = Watched(self.first_order), trial.setting.records
        batches = trial.train(model, model.records(records), shuffled=False).batches
        steps = self._steps(batches, records)
        indices = np.concatenate([np.zeros(0, int), *(step.indices for step in steps)])
        return {
            "sizes": np.array([len(step.indices) for step in steps], int),
            "moves": np.array([step.moved for step in steps]),
            "uses": np.bincount(indices, minlength=records)[: min(records, _FOLLOWED)],
            "granule": np.gcd.reduce(np.array([batch.rows for batch in batches], int)),
            "scale": max((batch.scale for batch in batches), default=0),
        }

    def _steps(self, batches: list[SeenBatch], records: int) -> list[_Step]:
        """A step is the batches at one set of weights, and any repeats of them at others."""
        steps: list[_Step] = []
        starts = [i for i, batch in enumerate(batches) if batch.changed or i == 0]
        for start, end in itertools.pairwise([*starts, len(batches)]):
            indices = np.unique(np.concatenate([batch.indices for batch in batches[start:end]]))
            if not len(indices) and batches[start].rows:  # Other data, such as public records.
                continue
            if steps and 0 < len(indices) < records and np.array_equal(indices, steps[-1].indices):
                steps[-1].passes += 1
            else:
                steps.append(_Step(indices, batches[start].moved))
        # A zeroth-order step reads its batch at two points or more, and an evaluation at one.
        return [step for step in steps if self.first_order or step.passes > 1]


class Infinite(Probe):
    """An infinite feature, in so many records that some batch is sure to have one."""

    name = "infinite"

    def run(self, trial: Trial) -> dict[str, Any]:
        x = np.ones((min(trial.setting.records, 100), Slope.features))
        x[:, 0] = np.inf
        return {"finite": np.isfinite(trial.train(Slope(), x).ours[0]).all()}


class Normalising(Probe):
    """A model with running statistics, which record the data if the code accepts them."""

    name = "normalising"

    def run(self, trial: Trial) -> dict[str, Any]:
        x = np.full((trial.setting.records, Slope.features), 7.0)
        added = trial.train(Slope(normalised=True), x).added
        return {"recorded": added.size > 0 and added[0] > 0.5}
