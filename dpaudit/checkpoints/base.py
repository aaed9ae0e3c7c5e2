"""What every kind of canary for one training run provides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import nn

from dpaudit.checkpoints.manifest import Manifest
from dpaudit.checkpoints.scoring import Checkpoint
from dpaudit.gauge.sizing import SizeLimits
from dpaudit.verdicts.claim import ClaimSettings
from dpaudit.verdicts.evidence import Evidence

LOOKED_AT = 2000
"""The number of records that are read to learn the classes and the range of the features."""


@dataclass(frozen=True)
class Request:
    """The arguments of `plant`."""

    dataset: Any
    budget: SizeLimits
    model: Any
    classes: int | None
    plan: ClaimSettings
    head: nn.Module | None
    clip_share: float | None


class Kind(ABC):
    """One kind of canary: how it is drawn, planted and read from the trained model."""

    name: ClassVar[str]

    @abstractmethod
    def settings(self, request: Request) -> dict[str, Any]:
        """Validate the request, and return what a manifest must hold to be the one it asks for."""

    @abstractmethod
    def draw(self, request: Request, rng: np.random.Generator) -> Manifest:
        """New canaries, with their secret coins."""

    @abstractmethod
    def plant(self, request: Request, manifest: Manifest) -> Any:
        """The data with the canaries in them. A torch model is changed in place, if need be."""

    @abstractmethod
    def evidence(self, manifest: Manifest, trained: Checkpoint, claimed: ClaimSettings) -> Evidence:
        """What the trained model shows of the canaries."""
