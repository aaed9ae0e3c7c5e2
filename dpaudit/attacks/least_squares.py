"""An attack that recovers the noisy slopes from the final model and the published directions."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dpaudit.core.training import InsertionSchedule, Release
from dpaudit.engine.precision import double


@dataclass(frozen=True)
class LeastSquares:
    """The log-likelihood ratio of a steep canary along `direction`, up to scale, on flat losses.

    With the directions as the rows of D, the model moves by D^T s times the canary's sign, where
    s holds the signs of D `direction`. The noise has the covariance a D^T D + b I.
    """

    start: Tensor
    direction: Tensor
    schedule: InsertionSchedule
    along: float
    """a, the noise's variance along each direction."""
    across: float
    """b for one step, the noise's variance on each coordinate."""

    def __call__(self, release: Release) -> Tensor:
        assert release.directions is not None
        directions = double(release.directions)
        used = directions.new_tensor([self.schedule.joins(t) for t in range(directions.shape[1])])
        signs = (directions @ double(self.direction)).sign() * used[:, None]
        signs = signs.flatten(1)[..., None]
        rows = directions.flatten(1, 2)
        moved = double(self.start - release.parameters)[..., None]
        # The two forms are equal, and the smaller matrix is the one that is not singular.
        if rows.shape[1] <= rows.shape[2]:
            gram = rows @ rows.mT
            left = signs
            right = rows @ moved
        else:
            gram = rows.mT @ rows
            left = rows.mT @ signs
            right = moved
        gram *= self.along
        diagonal = gram.diagonal(dim1=1, dim2=2)
        diagonal += self.across * release.steps + 1e-12 * diagonal.mean(1, keepdim=True)
        return (left * torch.linalg.solve(gram, right)).sum((1, 2))
