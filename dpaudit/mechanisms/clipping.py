"""The rules that bound a record's gradient. Under each, its whole norm is at most `clip`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dpaudit.core.training import Clipping

if TYPE_CHECKING:
    from torch import Tensor

STABILITY = 0.01
"""What normalised clipping adds to a gradient's norm, so that a tiny one stays small."""


@dataclass(frozen=True)
class _Normalise:
    clip: float

    def __call__(self, norms: Tensor) -> Tensor:
        return self.clip / (norms + STABILITY)


def flat(clip: float, tensors: tuple[int, ...]) -> Clipping:
    """A gradient that is longer than `clip` is shortened to it."""
    return Clipping(clip)


def per_layer(clip: float, tensors: tuple[int, ...]) -> Clipping:
    """Each tensor is clipped alone, to an equal share of the squared norm."""
    return Clipping(clip / math.sqrt(len(tensors) or 1), tensors=tensors)


def normalised(clip: float, tensors: tuple[int, ...]) -> Clipping:
    """Every gradient is scaled to almost the length `clip`, however short it was."""
    return Clipping(clip, scale=_Normalise(clip))


RULES: dict[str, Callable[[float, tuple[int, ...]], Clipping]] = {
    "flat": flat,
    "per-layer": per_layer,
    "normalised": normalised,
}
