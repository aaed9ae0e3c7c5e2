"""Attacks that score a model by how far it moved the way that the canary pushes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dpaudit.core.training import Release
from dpaudit.engine.precision import double

_NUMBERS_AT_ONCE = 1 << 16  # Their copies in double precision stay in the cache.


@dataclass(frozen=True)
class Displacement:
    """The distance that a model moved from `start`, against the canary's `gradient`."""

    start: Tensor
    """[P]: the parameters that every run starts from."""
    gradient: Tensor | Callable[[int], Tensor]
    """[P]: the canary's gradient, or its total as a function of the number of steps."""

    def __call__(self, release: Release) -> Tensor:
        gradient = self.gradient(release.steps) if callable(self.gradient) else self.gradient
        parameters, gradient = release.parameters, double(gradient)
        runs = max(1, _NUMBERS_AT_ONCE // len(gradient)) if parameters.is_cpu else len(parameters)
        return torch.cat([double(self.start - some) @ gradient for some in parameters.split(runs)])


@dataclass(frozen=True)
class Coordinates:
    """A score for each of several canaries: how far its coordinate fell behind a shadow run's."""

    coordinates: np.ndarray
    """[tensors, canaries]: the parameters that each canary pushes."""
    shadow: dict[int, Tensor]
    """Those coordinates of a run without canaries or noise, by its number of steps."""

    def __call__(self, release: Release) -> Tensor:
        return (self.shadow[release.steps] - release.parameters[:, self.coordinates]).sum(1)
