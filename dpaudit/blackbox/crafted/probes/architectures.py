"""Models under which ordinary cross-entropy gives each record exactly the gradient we choose.

These are descriptions. A trainer builds them in its own framework, or else passes on `pushes`.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

Pushes = dict[str, np.ndarray]
"""For each parameter, in order, minus the gradients of some records with the label 0."""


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

    @classmethod
    def square(cls, cells: int, layers: int = 1) -> "Gates":
        """The smallest square layers with this many weights each."""
        side = math.isqrt(cells - 1) + 1
        return cls(layers, side, side)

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

    def pushes(self, inputs: np.ndarray) -> Pushes:
        found = {}
        for layer, part in enumerate(np.split(inputs, self.layers, axis=1)):
            u, v = part[:, : self.columns], part[:, self.columns :]
            found[f"weight_{layer}"] = v[:, :, None] * u[:, None, :]
            if self.bias:
                found[f"bias_{layer}"] = v
        return found


@dataclass(frozen=True)
class Slope:
    """One vector w. A record x has the loss of a large constant minus `gain` x . w.

    With the label 1, its loss is 0.
    """

    features: ClassVar[int] = 16
    gain: float = 1.0
    normalised: bool = False
    """Whether batch normalisation comes first."""

    def pushes(self, inputs: np.ndarray) -> Pushes:
        return {"weight_0": self.gain * inputs[:, None, :]}


@dataclass(frozen=True)
class Pushed:
    """Vectors. A record with the label 0 and the signs of `mark` has the gradient -`push`.

    Any other record has none. Signs survive scaling, and no other record can come to bear them.
    """

    rows: ClassVar[int] = 8
    push: np.ndarray
    """[tensors, weights]"""
    mark: np.ndarray

    def pushes(self, inputs: np.ndarray) -> Pushes:
        """Matrices of full rank and vectors in turn, so that a norm of the wrong kind shows."""
        found = {}
        for i, push in enumerate(self.push):
            shaped = push if i % 2 else push.reshape(math.gcd(len(push), self.rows), -1)
            name = f"{'bias' if i % 2 else 'weight'}_{i // 2}"
            found[name] = np.broadcast_to(shaped, (len(inputs), *shaped.shape))
        return found


Architecture = Gates | Slope | Pushed
