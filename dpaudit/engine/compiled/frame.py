"""The memory of a compiled step.

Each lane of a vector belongs to one record, and LANES records make a tile. So every loop is that
of a single record, whatever the layer's shape, and records never mix until they are summed. All
that a step knows about one tile lies in its frame, and a few frames are in use at once.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dpaudit.engine.compiled.graph import OUTSIDE
from dpaudit.engine.compiled.jit import Code, Index, Pointer, Value

MOST_RECORDS = 512
"""The most records in all the frames that are in use at once."""


@dataclass(frozen=True)
class Image:
    """A layer's values, or their errors, in a frame: a row of channels for each position."""

    start: int
    positions: int
    channels: int

    @property
    def pitch(self) -> int:
        """The distance between rows. An odd one spreads them over the cache's sets."""
        return self.channels | 1

    def row(self, tile: Pointer, position: Index) -> Pointer:
        return tile + position * self.pitch + self.start

    def each(self, code: Code) -> Iterator[Value]:
        """A loop over all its vectors, by their offsets from `start`."""
        for position in code.range(self.positions):
            for first, size in code.blocks(self.channels, 4):
                yield from (position * self.pitch + first + i for i in range(size))

    def offsets(self, positions: np.ndarray) -> np.ndarray:
        """Where the rows of `positions` start. Those in the padding get the frame's zeros."""
        return np.where(positions == OUTSIDE, 0, self.start + positions * self.pitch)


class Frame:
    """The layout of a frame, counted in vectors. It starts with `zeros` that are never written."""

    def __init__(self, zeros: int) -> None:
        self._used = zeros
        self.shared = 0
        """The vectors before the first frame, which belong to no one tile."""
        self._slots: dict[int, int] = {}
        self.by_tensor = False
        """Whether each tensor has a norm, and a clipping factor, of its own."""
        self.tiles = 1
        """The most tiles in use at once."""

    @property
    def size(self) -> int:
        return self._used | 1

    @property
    def slots(self) -> list[int]:
        return list(self._slots.values())

    def take(self, vectors: int) -> int:
        """Set aside some vectors, and return where they start."""
        self._used += vectors
        return self._used - vectors

    def share(self, vectors: int) -> int:
        """Set aside some shared vectors, and return their offset from the first frame."""
        self.shared += vectors
        return -self.shared

    def image(self, positions: int, channels: int) -> Image:
        """Set aside an image, with a spare row that takes unwanted results."""
        return Image(self.take((positions + (positions > 1)) * (channels | 1)), positions, channels)

    def slot(self, tensor: int) -> int:
        """The vector in which the tensor that starts at `tensor` sums its squared norm.

        Clipping then replaces that norm by the records' factors.
        """
        key = tensor if self.by_tensor else 0
        if key not in self._slots:
            self._slots[key] = self.take(1)
        return self._slots[key]


@dataclass(frozen=True)
class Operands:
    """What one of a step's functions works on: one run, and `tiles` tiles of records."""

    frame: Frame
    code: Code
    frames: Pointer
    tiles: Value
    model: Pointer
    """The run's parameters."""
    result: Pointer
    """The run's sum of gradients, or whatever else the step gives."""

    def tile(self, index: Index) -> Pointer:
        return self.frames + index * self.frame.size

    def each_tile(self) -> Iterator[Pointer]:
        return map(self.tile, self.code.range(self.tiles))

    def tile_groups(self, size: int) -> Iterator[list[Pointer]]:
        """A loop over the tiles, `size` at a time, and then over the rest one by one."""
        whole = self.tiles - self.tiles % size
        for first in self.code.range(whole, step=size):
            tile = self.tile(first)
            yield [tile + i * self.frame.size for i in range(size)]
        if size > 1:
            for index in self.code.range(self.tiles, whole):
                yield [self.tile(index)]
