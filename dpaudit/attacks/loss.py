"""Score a model by how well it fits the canary."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from dpaudit.core.training import Records, Release


@dataclass(frozen=True)
class LowLoss:
    """Minus the loss of the members' record, plus that of the non-members' if there is one."""

    records: Records

    def __call__(self, release: Release) -> Tensor:
        losses = self.records.losses(release.parameters, np.arange(len(self.records)))
        return losses[:, 1:].sum(1) - losses[:, 0]
