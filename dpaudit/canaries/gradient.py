"""Crafted gradients, as records whose loss is linear in the parameters."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dpaudit.core.events import Adjacency
from dpaudit.core.training import Clipping


@dataclass(frozen=True)
class LinearLosses:
    """Constant gradients: record i has the loss `slopes[i] . (parameters - origin)`."""

    slopes: Tensor
    origin: Tensor | float = 0.0

    def __len__(self) -> int:
        return len(self.slopes)

    def losses(self, parameters: Tensor, rows: np.ndarray) -> Tensor:
        return (parameters - self.origin) @ self.slopes[rows].T

    def two_point_slopes(
        self, parameters: Tensor, directions: Tensor, smoothing: float, rows: np.ndarray
    ) -> Tensor:
        columns, slopes, _ = self._narrowed
        return (directions if columns is None else directions[..., columns]) @ slopes[rows].T

    def add_gradients(
        self, parameters: Tensor, rows: np.ndarray, clipping: Clipping, total: Tensor
    ) -> None:
        if len(sizes := list(clipping.tensors)) > 1:
            for into, part in zip(total.split(sizes, 1), self.slopes.split(sizes, 1), strict=True):
                norms = part[rows].square().sum(1).expand(len(total), -1)
                into += clipping.factors(norms) @ part[rows]
            return
        if self._spikes is not None:
            places, heights = (part[rows] for part in self._spikes)
            factors = clipping.factors(heights.square().expand(len(total), -1))
            total.index_add_(1, places, factors * heights)
            return
        columns, slopes, norms = self._narrowed
        is_tiny = total.is_cpu and slopes.numel() <= 4 and total.dtype == torch.float32
        if is_tiny and columns is not None and clipping.scale is None:  # NumPy's calls cost less.
            with np.errstate(all="ignore"):
                scales = np.minimum(1 / np.sqrt(norms.numpy()[rows]) * clipping.norm, 1)
            if clipping.weights is not None:
                scales = scales * clipping.weights.astype(scales.dtype, copy=False)
            total.numpy()[:, columns.numpy()] += scales.dot(slopes.numpy()[rows])
            return
        if not np.array_equal(rows, np.arange(len(slopes))):
            slopes, norms = slopes[rows], norms[rows]
        factors = clipping.factors(norms.expand(len(total), -1))
        if columns is None:
            total.addmm_(factors, slopes)
        else:
            total.index_add_(1, columns, factors @ slopes)

    @cached_property
    def _spikes(self) -> tuple[Tensor, Tensor] | None:
        """Each record's coordinate and slope, if there are many and each has just one."""
        if len(self) < 256 or (self.slopes.count_nonzero(1) != 1).any():
            return None
        rows, places = self.slopes.nonzero().T
        return places, self.slopes[rows, places]

    @cached_property
    def _narrowed(self) -> tuple[Tensor | None, Tensor, Tensor]:
        """The coordinates with a slope, if they are few; the slopes there; their squared norms."""
        columns, slopes = None, self.slopes
        if 16 * len(used := slopes.any(dim=0).nonzero()[:, 0]) <= slopes.shape[1]:
            columns, slopes = used, slopes[:, used]
        return columns, slopes, slopes.square().sum(1)


def crafted(gradients: Tensor, adjacency: Adjacency, origin: Tensor | float = 0.0) -> LinearLosses:
    """A canary's records, with one slot for each row of `gradients` [slots, P].

    Under replace-one, non-members get minus that gradient.
    """
    if adjacency == "replace-one":
        gradients = torch.stack([gradients, -gradients], dim=1).flatten(0, 1)
    return LinearLosses(gradients, origin)
