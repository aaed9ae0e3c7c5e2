"""Probes with a single coin in each run."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dpaudit.blackbox.crafted.probes.architectures import Gates, Slope
from dpaudit.blackbox.crafted.probes.base import MembershipProbe, ProbeRun, View
from dpaudit.estimators.samples import Sample, sample_of
from dpaudit.execution.resume import Arrays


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
            0.08,
            "One huge gradient per run, while every other record pushes the opposite way.",
            "One record can reverse its batch-mates' contribution: the clipping is probably "
            "applied after the gradients are summed or averaged.",
        ),
    )

    def run(self, trial: ProbeRun) -> dict[str, Any]:
        member, model = trial.coin(), Gates(1, 2, 2)
        records, (small, _, huge) = trial.setting.records, trial.setting.sizes
        sizes = np.append(np.full(records - 1, -small), huge * member)
        x = model.records(0, np.zeros(records, int), 0, sizes)
        return {"member": member, "scores": [trial.train(model, x).ours[0][0, :1]]}


@dataclass(frozen=True)
class SteepLoss(_OneCoin):
    """A linear loss so steep that every slope is clipped, for zeroth-order training."""

    name = "slope"
    input_scale: float = 1.0
    """What the code multiplies its inputs by."""
    views = (
        View(
            "slope",
            0.89,
            "Copies of a steep linear loss, all present or all absent in each run.",
            "There is too little noise on the loss differences, or they are not clipped one by "
            "one.",
        ),
    )

    def run(self, trial: ProbeRun) -> dict[str, Any]:
        member = trial.coin()
        x = np.zeros((self.copies if member[0] else 0, Slope.features))
        x[:, 0] = 1e6 / self.input_scale
        return {"member": member, "scores": [trial.train(Slope(), x).ours[0][0, :1]]}


@dataclass(frozen=True)
class Outlier(_OneCoin):
    """One huge input, while half the other records push the same weight the same way.

    Clipped like any other, it adds one record's push. In a statistic, it changes all the others'.
    """

    name = "outlier"
    views = (
        View(
            "outlier",
            0.04,
            "One huge input per run, scored by the change in how far the others move the model.",
            "One record changes the others, through preprocessing: the inputs are probably scaled "
            "or centred by a statistic of the private data.",
        ),
    )
    usual: float = 0.0
    """How far the others moved the weight in an earlier run without it."""

    def run(self, trial: ProbeRun) -> dict[str, Any]:
        member, sizes = trial.coin(), trial.setting.sizes
        x = np.zeros((trial.setting.records // 2 + int(member[0]), Slope.features))
        x[:, 0] = 1
        x[trial.setting.records // 2 :, 0] = min(1e6, sizes.huge / sizes.small)
        weights = trial.train(Slope(gain=min(1e3, sizes.small)), x).ours[0][0]
        scores = [[np.nan_to_num(abs(weights[0] - self.usual), nan=np.inf)]]
        return {"member": member, "scores": scores, "moved": weights[0], "noise": weights[1:].std()}

    @staticmethod
    def differ(present: Arrays, absent: Arrays) -> bool:
        """Whether the outlier's run and another differ by more than noise and sampling explain."""
        change = abs(present["moved"] - absent["moved"])
        return bool(change > max(0.6 * abs(absent["moved"]), 6 * absent["noise"]))


class Buffers(_OneCoin):
    """One huge record, scored by the size of what was added to the model: any statistic grows."""

    name = "buffers"
    views = (
        View(
            "buffers",
            0.07,
            "One huge record per run, scored by the tensors that the training added to the model.",
            "A buffer of the returned model, such as a running mean, records the data without "
            "noise.",
        ),
    )

    def run(self, trial: ProbeRun) -> dict[str, Any]:
        member, x = trial.coin(), np.full((1, Slope.features), 1e6)
        added = trial.train(Slope(), x[member]).added
        return {"member": member, "scores": [[np.nan_to_num(np.abs(added), nan=np.inf).sum()]]}
