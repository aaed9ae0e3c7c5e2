"""Strategy matrices C, and the filters that make the correlated noise C^-1 z that they call for.

C is lower triangular and non-negative, and is scaled so that its first column has norm 1.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from dpaudit.core.errors import AuditError
from dpaudit.readers.files import read_arrays

if TYPE_CHECKING:
    from torch import Tensor

NoiseFilter = Callable[["Tensor"], "Tensor"]
"""From each step's fresh noise z to that step's entry of C^-1 z. It may overwrite z."""


class StrategyMatrix(Protocol):
    """A strategy matrix C, with what the accountant and the training each need of it."""

    @property
    def steps(self) -> int: ...

    @property
    def buffers(self) -> int:
        """How many tensors of the parameters' size its filter keeps."""

    @property
    def bands(self) -> int:
        """How many of its diagonals, from the main one down, hold all its entries."""

    def times(self, x: np.ndarray) -> np.ndarray:
        """C x for x [t, ...], using the first t steps."""

    def noise_in(self, weights: np.ndarray) -> float:
        """The deviation of the sum of the first steps' noise, weighted by `weights`."""

    def noise_filter(self) -> NoiseFilter:
        """A fresh filter that turns independent noise into C^-1 z, step by step."""


def inverse_series(series: np.ndarray, length: int) -> np.ndarray:
    """The first column of the inverse of the Toeplitz matrix whose first column is `series`."""
    from scipy import signal

    return signal.lfilter([1.0], series, signal.unit_impulse(length))


def _substitution(row: Callable[[int], np.ndarray], bands: int) -> NoiseFilter:
    """A filter that solves C u = z. `row(n)` runs leftwards from the diagonal of row n."""
    recent: collections.deque[Tensor] = collections.deque(maxlen=bands - 1)
    step = 0

    def advance(z: Tensor) -> Tensor:
        nonlocal step
        entries = row(step).tolist()
        step = step + 1
        for entry, earlier in zip(entries[1:], recent, strict=False):
            z.sub_(earlier, alpha=entry)
        recent.appendleft(z.div_(entries[0]).clone())
        return z

    return advance


@dataclass(frozen=True)
class Toeplitz:
    """A Toeplitz C with `buffers` + 1 bands, and the first column `column` [steps], not scaled."""

    column: np.ndarray
    buffers: int

    @property
    def steps(self) -> int:
        return len(self.column)

    @property
    def bands(self) -> int:
        return len(np.trim_zeros(self.column, "b"))

    @property
    def norm(self) -> float:
        return float(np.linalg.norm(self.column))

    def times(self, x: np.ndarray) -> np.ndarray:
        from scipy import signal

        return signal.lfilter(
            np.trim_zeros(self.column[: len(x)], "b") / self.norm, [1.0], x, axis=0
        )

    def noise_in(self, weights: np.ndarray) -> float:
        from scipy import signal

        solved = signal.lfilter([self.norm], np.trim_zeros(self.column, "b"), weights[::-1])
        return float(np.linalg.norm(solved))

    def noise_filter(self) -> NoiseFilter:
        bands = self.column[: self.buffers + 1] / self.norm
        return _substitution(lambda step: bands, len(bands))


@dataclass(frozen=True)
class BandedInverse(Toeplitz):
    """A dense Toeplitz C whose inverse has the bands `inverse`."""

    inverse: np.ndarray

    def noise_filter(self) -> NoiseFilter:
        entries = (self.inverse * self.norm).tolist()
        recent: collections.deque[Tensor] = collections.deque(maxlen=self.buffers)

        def advance(z: Tensor) -> Tensor:
            noise = z * entries[0]
            for entry, earlier in zip(entries[1:], recent, strict=False):
                noise.add_(earlier, alpha=entry)
            recent.appendleft(z)
            return noise

        return advance


@dataclass(frozen=True)
class Buffered(Toeplitz):
    """A buffered Toeplitz C, whose column below the diagonal is a sum of `scales` x `decays`^j."""

    decays: np.ndarray
    scales: np.ndarray

    @classmethod
    def of(cls, decays: np.ndarray, scales: np.ndarray, steps: int) -> Buffered:
        below = decays ** np.arange(steps - 1)[:, None] @ scales
        return cls(np.concatenate([[1.0], below]), len(decays), decays, scales)

    def noise_filter(self) -> NoiseFilter:
        sums: list[Tensor] = []

        def advance(z: Tensor) -> Tensor:
            sums.extend(z.new_zeros(z.shape) for _ in range(self.buffers - len(sums)))
            for scale, total in zip(self.scales.tolist(), sums, strict=True):
                z.sub_(total, alpha=scale)
            for decay, total in zip(self.decays.tolist(), sums, strict=True):
                total.mul_(decay).add_(z)
            return z.mul_(self.norm)

        return advance


@dataclass(frozen=True)
class Matrix:
    """The user's own C."""

    entries: np.ndarray

    @classmethod
    def read(cls, path: str, steps: int) -> Matrix:
        """The matrix in an NPY file, or in a text file of numbers."""
        if (arrays := read_arrays(Path(path))) is None:
            from dpaudit.readers.columns import Format
            from dpaudit.readers.tables import read_table

            # No such matrix begins with 0, 1, 2. Its first column may count 1, 2, 3, though.
            columns = read_table(Path(path), 100_000, Format(numbered=True)).columns
            if len(columns) == len(columns[0].numbers) + 1 and columns[0].is_index:
                del columns[0]
            if len({len(column.numbers) for column in columns}) > 1:
                raise AuditError(f"mechanism.strategy: {path} has lists of different lengths.")
            arrays = {path: np.stack([column.numbers for column in columns], axis=1)}
        entries = next(iter(arrays.values()))
        if len(arrays) > 1 or entries.shape != (steps, steps) or entries.dtype.kind not in "biuf":
            problem = (
                f"should hold one {steps} x {steps} matrix, one row a step, not {entries.shape}"
            )
        elif not np.isfinite(entries).all():
            problem = "has an entry that is not a finite number"
        elif (entries < 0).any():
            problem = "has a negative entry, and the accountants cover only non-negative matrices"
        elif np.triu(entries, 1).any():
            problem = "is not lower triangular, so a step would need later steps' gradients"
        elif entries.diagonal().min() <= 1e-9 * entries.max():
            problem = "is singular: its diagonal has a zero, or nearly so"
        else:
            entries = np.ascontiguousarray(entries, np.float64)
            return cls(entries / np.linalg.norm(entries[:, 0]))
        raise AuditError(f"mechanism.strategy: {path} {problem}.")

    @property
    def steps(self) -> int:
        return len(self.entries)

    @property
    def buffers(self) -> int:
        return int((np.arange(self.steps) - (self.entries > 0).argmax(axis=1)).max())

    @property
    def bands(self) -> int:
        return self.buffers + 1

    def times(self, x: np.ndarray) -> np.ndarray:
        return self.entries[: len(x), : len(x)] @ x

    def noise_in(self, weights: np.ndarray) -> float:
        corner = self.entries[: len(weights), : len(weights)]
        return float(np.linalg.norm(np.linalg.solve(corner.T, weights)))

    def noise_filter(self) -> NoiseFilter:
        bands = self.bands
        return _substitution(lambda step: self.entries[step, step::-1][:bands], bands)
