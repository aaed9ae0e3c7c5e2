"""Privacy events: what a mechanism declares about itself, and all that an accountant sees."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from dpaudit.core.training import Curvature


def _usual_name(value: Any) -> Any:
    synonyms = {"zero-out": "add-remove", "add/remove": "add-remove", "substitute": "replace-one"}
    return synonyms.get(value, value) if isinstance(value, str) else value


Adjacency = Annotated[Literal["add-remove", "replace-one"], BeforeValidator(_usual_name)]


def sensitivity(adjacency: Adjacency) -> int:
    """How many clip norms apart the two worlds' contributions can be."""
    return 2 if adjacency == "replace-one" else 1


@dataclass(frozen=True)
class Event:
    """The base of all privacy events."""


@dataclass(frozen=True)
class GaussianEvent(Event):
    """`steps` adaptive Gaussian sums, each joined by the record with probability `sample_rate`."""

    noise_multiplier: float
    steps: int
    sample_rate: float = 1.0
    adjacency: Adjacency = "add-remove"

    @property
    def unamplified_mu(self) -> float:
        """The Gaussian-DP parameter if the record joined every step."""
        if self.steps == 0 or self.sample_rate == 0:
            return 0.0
        if self.noise_multiplier == 0:
            return math.inf
        return sensitivity(self.adjacency) * math.sqrt(self.steps) / self.noise_multiplier


@dataclass(frozen=True)
class ZerothOrderEvent(Event):
    """The final model of Noisy-ZOGD. The fields are the mechanism's settings, and the task's."""

    noise_std: float
    steps: int
    records: int
    dimension: int
    directions: int
    orthonormal: bool
    directional_share: float
    learning_rate: float
    radius: float
    smoothing: float
    clip: float
    adjacency: Adjacency
    curvature: Curvature | None
