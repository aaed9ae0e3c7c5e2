"""The likelihood ratio of a constant canary, for an observer of every step."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy import special
from torch import Tensor

from dpaudit.core.training import Release

Ratio = Callable[[np.ndarray], np.ndarray]
"""From the noisy sums [steps, R] along the canary, in clip norms, to log-likelihood ratios [R]."""


@dataclass(frozen=True)
class Transcript:
    """The attack that applies `ratio` to every step's noisy sum along the canary."""

    coordinates: np.ndarray
    """Those that the canary pushes, all alike."""
    clip: float
    ratio: Ratio

    def __call__(self, release: Release) -> Tensor:
        assert release.transcript is not None
        sums = torch.stack([total[:, self.coordinates].sum(1) for total in release.transcript])
        sums /= math.sqrt(len(self.coordinates))
        return torch.from_numpy(self.ratio(sums.cpu().double().numpy() / self.clip))


def scheduled(joins: Callable[[int], bool], sums: np.ndarray) -> np.ndarray:
    """The log ratio under fixed batches, up to scale and shift: the sum of the canary's steps."""
    return np.array([joins(step) for step in range(len(sums))]) @ sums


def poisson(rate: float, variance: float, sums: np.ndarray) -> np.ndarray:
    """The log ratio under Poisson sampling, whose steps are independent."""
    absent = math.log1p(-rate) if rate < 1 else -math.inf
    return np.logaddexp(absent, math.log(rate) + (sums - 0.5) / variance).sum(axis=0)


def shuffled(batches: int, variance: float, sums: np.ndarray) -> np.ndarray:
    """The log ratio with one use, drawn anew, in each epoch of `batches` steps.

    A batch that has not happened yet has the ratio 1.
    """
    logs = np.pad((sums - 0.5) / variance, ((0, -len(sums) % batches), (0, 0)))
    return special.logsumexp(logs.reshape(-1, batches, sums.shape[1]), axis=1).sum(axis=0)


def binned(times: Ratio, means: np.ndarray, variance: float, sums: np.ndarray) -> np.ndarray:
    """The log ratio under balls-in-bins sampling, whose bins have the `means` [steps, bins].

    `times` multiplies by the strategy matrix, which makes the noise independent again.
    """
    seen = means[: len(sums)]
    return special.logsumexp((times(sums).T @ seen - (seen**2).sum(axis=0) / 2) / variance, axis=1)
