"""Attacks that score a model by how well it fits an input canary."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dpaudit.core.training import Records, Release
from dpaudit.engine.network import NetworkRecords


@dataclass(frozen=True)
class LowLoss:
    """Minus the loss of the members' record, plus that of the non-members' if there is one."""

    records: Records

    def __call__(self, release: Release) -> Tensor:
        losses = self.records.losses(release.parameters, np.arange(len(self.records)))
        return losses[:, 1:].sum(1) - losses[:, 0]


@dataclass(frozen=True)
class Margin:
    """The logit of the members' label, less the mean of the others' or the non-members' label's.

    Unlike the loss it is linear in the logits, so it does not follow whichever class the noise
    happens to favour.
    """

    records: NetworkRecords

    def __call__(self, release: Release) -> Tensor:
        records = self.records
        labels = self.records.targets
        logits = records.network.outputs(release.parameters, records.inputs[:1])[:, 0].double()
        own, *replaced = logits[:, labels].T
        if replaced:
            return own - replaced[0]
        return own - (logits.sum(1) - own) / (logits.shape[1] - 1)


@dataclass(frozen=True)
class LogOdds:
    """log p - log(1 - p) for the members' label, which is what LiRA fits Gaussians to."""

    records: NetworkRecords

    def __call__(self, release: Release) -> Tensor:
        records = self.records
        logits = records.network.outputs(release.parameters, records.inputs[:1])[:, 0].double()
        others = logits.index_fill(1, records.targets[:1], -torch.inf).logsumexp(1)
        return logits[:, records.targets][:, 0] - others
