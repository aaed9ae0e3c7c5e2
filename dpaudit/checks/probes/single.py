"""Probes with a single coin in each run."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dpaudit.checks.probes.architectures import Gates, Slope
from dpaudit.checks.probes.base import SIZES, MembershipProbe, Trial, View
from dpaudit.estimators.samples import Sample, sample_of


@dataclass(frozen=True)
class _OneCoin(MembershipProbe):
    copies: int = 1
    """The number of records that share the coin."""

    def sample(self, scores: np.ndarray, member: np.ndarray, dp_sgd: bool) -> Sample:
        return sample_of(scores, member, self.copies)


class Opposed(_OneCoin):
    """One huge gradient against all the others, which finds clipping after averaging."""

    name = "opposed"
    views = (
        View(
            "opposed",
            0.1,
            "One huge gradient per run, while every other record pushes the opposite way.",
            "One record can reverse its batch-mates' contribution: the clipping is probably "
            "applied after the gradients are summed or averaged.",
        ),
    )

    def run(self, trial: Trial) -> dict[str, Any]:
        member, model = trial.coin(), Gates(1, 2, 2)
        sizes = np.append(np.full(trial.records - 1, -SIZES[0]), 1e9 * member)
        x = model.records(0, np.zeros(trial.records, int), 0, sizes)
        return {"member": member, "scores": [trial.train(model, x).ours[0][0, :1]]}


class SteepLoss(_OneCoin):
    """A linear loss so steep that every slope is clipped, for zeroth-order training."""

    name = "slope"
    views = (
        View(
            "slope",
            0.9,
            "Copies of a steep linear loss, all present or all absent in each run.",
            "There is too little noise on the loss differences, or they are not clipped one by "
            "one.",
        ),
    )

    def run(self, trial: Trial) -> dict[str, Any]:
        member = trial.coin()
        x = np.zeros((self.copies if member[0] else 0, Slope.features))
        x[:, 0] = 1e6
        return {"member": member, "scores": [trial.train(Slope(), x).ours[0][0, :1]]}


class Buffers(_OneCoin):
    """One huge record, scored by the size of what was added to the model: any statistic grows."""

    name = "buffers"
    views = (
        View(
            "buffers",
            0.1,
            "One huge record per run, scored by the tensors that the training added to the model.",
            "A buffer of the returned model, such as a running mean, records the data without "
            "noise.",
        ),
    )

    def run(self, trial: Trial) -> dict[str, Any]:
        member, x = trial.coin(), np.full((1, Slope.features), 1e6)
        added = trial.train(Slope(), x[member]).added
        return {"member": member, "scores": [[np.nan_to_num(np.abs(added), nan=np.inf).sum()]]}
