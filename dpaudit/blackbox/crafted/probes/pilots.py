"""Probes with no coins. They observe the code, and test nothing."""

from typing import Any

import numpy as np

from dpaudit.blackbox.crafted.probes.architectures import Gates, Slope
from dpaudit.blackbox.crafted.probes.base import Probe, ProbeRun


class PilotProbe(Probe):
    """The same data in every run: small canaries on one weight, and large ones on another."""

    name = "pilot"

    def run(self, trial: ProbeRun) -> dict[str, Any]:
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


class EmptyProbe(Probe):
    """No canary at all, which suits any kind of training."""

    name = "blank"

    def run(self, trial: ProbeRun) -> dict[str, Any]:
        trained = trial.train(Slope(), np.zeros((0, Slope.features)))
        return {"noise": trained.ours[0].ravel(), "added": trained.added.size}


class StartProbe(Probe):
    """Parameters that are far from zero. Code that draws its own would pass those off as noise."""

    name = "start"

    def run(self, trial: ProbeRun) -> dict[str, Any]:
        model = Gates(1, 24, 24)
        signs = np.outer(*trial.rng.choice([-1.0, 1.0], (2, 24)))
        final = trial.train(model, np.zeros((0, model.features)), start=1e4 * signs).ours[0]
        return {"kept": np.mean(final * signs > 0) > 0.6}


class Scale(Probe):
    """Features of a known size, to learn how the code scales its inputs."""

    name = "scale"

    def run(self, trial: ProbeRun) -> dict[str, Any]:
        x = np.full((trial.setting.records, Slope.features), 1e3)
        return {"scale": trial.train(Slope(), x).largest_input / 1e3}


class Infinite(Probe):
    """An infinite feature, in so many records that some batch is sure to have one."""

    name = "infinite"

    def run(self, trial: ProbeRun) -> dict[str, Any]:
        x = np.ones((min(trial.setting.records, 100), Slope.features))
        x[:, 0] = np.inf
        return {"finite": np.isfinite(trial.train(Slope(), x).ours[0]).all()}


class Normalising(Probe):
    """A model with running statistics, which record the data if the code accepts them."""

    name = "normalising"

    def run(self, trial: ProbeRun) -> dict[str, Any]:
        x = np.full((trial.setting.records, Slope.features), 7.0)
        added = trial.train(Slope(normalised=True), x).added
        return {"recorded": added.size > 0 and added[0] > 0.5}
