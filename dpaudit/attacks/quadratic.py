"""The best attack on Noisy-ZOGD's final model, for quadratic losses and published directions."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dpaudit.core.training import Release
from dpaudit.engine.precision import double


@dataclass(frozen=True)
class QuadraticRatio:
    """The log-likelihood ratio of a steep canary along `direction`, from a start at the minimum.

    Given the directions, a step is linear in the model and the noise, so the final model is
    Gaussian, with one covariance in both worlds. That is exact until the projection is reached.
    """

    direction: Tensor
    contraction: Tensor
    """[P]: the diagonal of the shared Hessian, times the step size over the directions."""
    push: float
    """How far a clipped slope moves the model along one direction."""
    along: float
    """A step's noise variance along each direction."""
    across: float
    """That on each coordinate."""
    is_replaced: bool
    """Whether non-members have the opposite canary, and not none."""

    def __call__(self, release: Release) -> Tensor:
        assert release.directions is not None
        final, contraction = double(release.parameters)[..., None], double(self.contraction)
        mean, identity = torch.zeros_like(final), torch.eye(final.shape[1]).to(final)
        covariance = mean @ mean.mT
        for drawn in release.directions.unbind(1):
            rows = double(drawn)
            span = rows.mT @ rows
            step = identity - span * contraction
            mean = (
                step @ mean - self.push * rows.mT @ (rows @ double(self.direction)[:, None]).sign()
            )
            covariance = step @ covariance @ step.mT + self.along * span + self.across * identity
        diagonal = covariance.diagonal(dim1=1, dim2=2)
        diagonal += 1e-12 * diagonal.mean(1, keepdim=True)
        centred = 2 * final if self.is_replaced else final - mean / 2
        return (mean * torch.linalg.solve(covariance, centred)).sum((1, 2))
