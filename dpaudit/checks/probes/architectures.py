"""Models under which ordinary cross-entropy gives each record exactly the gradient we choose.

These are descriptions. Each trainer builds them in its own framework.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True)
class Gates:
    """Linear layers of `rows` x `columns` weights, side by side.

    A record holds an input u and a gate v for each layer. With the label 0, its gradient is -v u^T
    for that layer's weight and -v for its bias, whatever their values.
    """

    layers: int
    rows: int
    columns: int
    bias: bool = False
    watched: bool = False
    """Whether the trainer notes each batch that passes through."""

    @classmethod
    def square(cls, cells: int, layers: int = 1, watched: bool = False) -> "Gates":
        """The smallest square layers with this many weights each."""
        side = math.isqrt(cells - 1) + 1
        return cls(layers, side, side, watched=watched)

    @property
    def features(self) -> int:
        return self.layers * (self.rows + self.columns)

    def places(self, cells: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows and the columns of a layer's first `cells` weights."""
        return np.divmod(np.arange(cells), self.columns)

    def records(
        self, layer: ArrayLike, row: np.ndarray, column: ArrayLike, size: ArrayLike
    ) -> np.ndarray:
        """[len(row), features]: records whose gradient is -size at one weight each."""
        x = np.zeros((len(row), self.layers, self.columns + self.rows))
        index, layer = np.arange(len(row)), np.asarray(layer)
        x[index, layer, np.asarray(column)], x[index, layer, self.columns + row] = 1.0, size
        return x.reshape(len(row), self.features)

    def cells(self, batch: np.ndarray) -> np.ndarray:
        """The weight that each of those records in `batch` pushes, in a model of one layer."""
        used = batch[batch.any(axis=1)]
        rows, columns = used[:, self.columns :].argmax(1), used[:, : self.columns].argmax(1)
        return rows * self.columns + columns


@dataclass(frozen=True)
class Slope:
    """One vector w. A record x has the loss of a large constant minus x . w, or with label 1, 0."""

    features: ClassVar[int] = 16
    normalised: bool = False
    """Whether batch normalisation comes first."""


@dataclass(frozen=True)
class Pushed:
    """One vector w. A record with the label 0 and the signs of `mark` has the gradient -`push`.

    Any other record has none. Signs survive scaling, and no other record can come to bear them.
    """

    push: np.ndarray
    mark: np.ndarray


Architecture = Gates | Slope | Pushed
