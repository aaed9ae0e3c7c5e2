"""What zeroth-order methods ask of the records: clipped sums of losses, or of their differences."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING

from dpaudit.core.errors import AuditError
from dpaudit.mechanisms.sampling import Part

if TYPE_CHECKING:
    from torch import Tensor

_HEADROOM = 100  # Rounding may be at most this fraction of what is measured.


def _clipped_sum(values: Tensor, part: Part, clip: float) -> Tensor:
    """[R, K] from `values` [R, K, B]."""
    values = values.clamp_(-clip, clip)
    if part.weights is not None:
        values *= values.new_tensor(part.weights)[:, None]
    return values.sum(2)


def loss_sums(parts: Iterable[Part], points: Tensor, clip: float) -> Tensor:
    """[R, K]: the sum of the records' clipped losses at each of `points` [R, K, P]."""
    total = points.new_zeros(points.shape[:2])
    for part in parts:
        losses = part.records.losses(points.flatten(0, 1), part.rows)
        total += _clipped_sum(losses.unflatten(0, total.shape), part, clip)
    return total


def slope_sums(
    parts: Iterable[Part], parameters: Tensor, directions: Tensor, smoothing: float, clip: float
) -> Tensor:
    """[R, K]: the sum of the records' clipped two-point slopes along `directions` [R, K, P].

    Records may offer `two_point_slopes`, which gives them [R, K, B] without forming the points.
    """
    import torch

    total = parameters.new_zeros(directions.shape[:2])

    @functools.cache
    def points() -> Tensor:
        both = parameters.new_empty(2, *directions.shape)
        for side, step in zip(both, (smoothing, -smoothing), strict=True):
            torch.add(parameters[:, None], directions, alpha=step, out=side)
        return both.flatten(0, 2)

    for part in parts:
        shortcut = getattr(part.records, "two_point_slopes", None)
        slopes = shortcut and shortcut(parameters, directions, smoothing, part.rows)
        if slopes is None:
            ahead, behind = part.records.losses(points(), part.rows).unflatten(0, (2, *total.shape))
            slopes = (ahead - behind).div_(2 * smoothing)
        total += _clipped_sum(slopes, part, clip)
    return total


def check_smoothing(smoothing: float, entry: float, parameters: Tensor, clip: float) -> None:
    """Refuse a radius at which a two-point difference would be mostly rounding error.

    `entry` is the size of a typical coordinate of a direction. The step must register beside the
    largest parameter, and a slope of `clip` beside a loss of about 1.
    """
    import torch

    largest = max(1.0, float(parameters.nan_to_num(0, 0, 0).abs().max()))
    least = _HEADROOM * torch.finfo(parameters.dtype).eps * max(largest / entry, 1 / clip)
    if smoothing < least:
        remedy = "" if parameters.dtype == torch.float64 else ', or set task.precision = "float64"'
        raise AuditError(
            f"mechanism.smoothing: {smoothing:g} is too small for {parameters.dtype} with "
            f"parameters up to {largest:.3g}: the differences would be rounding error. Use at "
            f"least {1.1 * least:.2g}{remedy}."
        )
