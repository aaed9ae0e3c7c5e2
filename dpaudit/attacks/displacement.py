"""Score a model by how far it moved the way that the canary pushes."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from dpaudit.core.training import Release


@dataclass(frozen=True)
class Displacement:
    start: Tensor
    """[P]"""
    gradient: Tensor | Callable[[int], Tensor]
    """[P]: the canary's gradient, or its total as a function of the number of steps."""

    def __call__(self, release: Release) -> Tensor:
        gradient = self.gradient(release.steps) if callable(self.gradient) else self.gradient
        return (self.start - release.parameters).double() @ gradient.double()
