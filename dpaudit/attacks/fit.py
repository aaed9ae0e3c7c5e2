"""Attacks that score a model by how well it fits an input canary."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dpaudit.core.training import Records, Release
from dpaudit.engine.network import NetworkRecords
from dpaudit.engine.precision import double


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
        logits, labels = _logits_and_labels(self.records, release)
        own, *replaced = logits[:, labels].T
        if replaced:
            return own - replaced[0]
        return own - (logits.sum(1) - own) / (logits.shape[1] - 1)


@dataclass(frozen=True)
class LogOdds:
    """log p - log(1 - p) for the members' label, which is what LiRA fits Gaussians to."""

    records: NetworkRecords

    def __call__(self, release: Release) -> Tensor:
        logits, labels = _logits_and_labels(self.records, release)
        others = logits.index_fill(1, labels[:1], -torch.inf).logsumexp(1)
        return logits[:, labels][:, 0] - others


def _logits_and_labels(records: NetworkRecords, release: Release) -> tuple[Tensor, Tensor]:
    """The first record's logits [R, classes] in float64, and the labels on the same device."""
    logits = double(records.network.outputs(release.parameters, records.inputs[:1])[:, 0])
    return logits, records.targets.to(logits.device)
