"""The products of a convolution, computed in place from tables of where each tap reads.

No window is copied out, and taps that only meet padding are left out. A linear layer is the case
of one position.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dpaudit.engine.compiled.frame import Image, Operands
from dpaudit.engine.compiled.graph import OUTSIDE
from dpaudit.engine.compiled.jit import REGISTERS, Code, Index, Pointer, Value

SUMS = REGISTERS * 3 // 4
"""The running sums that fit in the registers beside their operands."""
HELD = 4 if REGISTERS == 32 else 3
"""How many operands stay in registers while the others pass by."""
_FEW_POSITIONS = 16


class Sums:
    """A block of running sums of products, in registers."""

    def __init__(self, code: Code, rows: int, columns: int) -> None:
        self._cells = [[code.variable() for _ in range(columns)] for _ in range(rows)]

    def add(self, passing: Iterable[Value], held: Sequence[Value]) -> None:
        """Add the outer product of `passing`, one for each row, and `held`, one for each column."""
        for cells, factor in zip(self._cells, passing, strict=True):
            for cell, value in zip(cells, held, strict=True):
                cell[0] = value.times(factor, cell[0])

    def __getitem__(self, place: tuple[int, int]) -> Value:
        return self._cells[place[0]][place[1]][0]


def squares(code: Code, vectors: Pointer, count: int) -> Value:
    """The sum of the squares of `count` vectors."""
    sums = [code.variable() for _ in range(min(count, 4))]
    for first, size in code.blocks(count, len(sums)):
        for i, cell in enumerate(sums[:size]):
            value = (vectors + first)[i]
            cell[0] = value.times(value, cell[0])
    return sum((cell[0] for cell in sums[1:]), sums[0][0])


class Lists:
    """A table of several lists of rows of integers."""

    def __init__(self, code: Code, lists: Sequence[np.ndarray]) -> None:
        self._code, self._width = code, lists[0].shape[1]
        self._rows = code.table(np.concatenate(lists))
        self._edges = code.table(np.cumsum([0, *(one.size for one in lists)]))

    def rows(self, index: Value) -> Iterator[Pointer]:
        """A loop over the rows of one list."""
        for offset in self._code.range(self._edges[index + 1], self._edges[index], self._width):
            yield self._rows + offset


def readers_of(sources: np.ndarray, positions: int) -> np.ndarray:
    """[input positions, taps]: the output position for which each tap reads each input."""
    readers = np.full((positions, sources.shape[1]), OUTSIDE)
    outputs, taps = np.nonzero(sources != OUTSIDE)
    readers[sources[outputs, taps], taps] = outputs
    return readers


@dataclass(frozen=True)
class Product:
    """out[p, o] = the sum over taps t and channels i of W[o, i, t] x source[sources[p, t], i].

    W starts at the parameter `weight`, and `strides` are those of its indices o and i.
    """

    source: Image
    out: Image
    sources: np.ndarray
    weight: int
    strides: tuple[int, int]

    def write(self, scope: Operands, store: Callable[[Pointer, Index, Value], None]) -> None:
        """Write its loops. `store(place, channel, value)` disposes of each result."""
        code, (across, along) = scope.code, self.strides
        by_tiles = self.out.positions <= (_FEW_POSITIONS if scope.frame.tiles >= HELD else 1)
        width = 1 if by_tiles else min(HELD, self.out.positions)
        groups = self._groups(width)
        outputs = code.table(self.out.offsets(groups))
        taps = Lists(code, [self._taps(group) for group in groups])
        for tiles in scope.tile_groups(min(HELD, scope.frame.tiles) if by_tiles else 1):
            held = len(tiles) * width
            for group in code.range(len(groups)):
                for first, size in code.blocks(self.out.channels, min(SUMS // held, 8)):
                    sums = Sums(code, size, held)
                    for tap in taps.rows(group):
                        weights = scope.model + first * across + tap[0] + self.weight
                        rows = _rows(tiles, tap + 1, width)
                        for i in code.range(self.source.channels):
                            column = weights + i * along
                            passing = (column[o * across] for o in range(size))
                            sums.add(passing, [row[i] for row in rows])
                    for j, row in enumerate(_rows(tiles, outputs + group * width, width)):
                        for o in range(size):
                            store(row + first + o, first + o, sums[o, j])

    def _groups(self, width: int) -> np.ndarray:
        """[groups, width]: the positions, with those that use the same taps side by side."""
        _, kinds = np.unique(self.sources == OUTSIDE, axis=0, return_inverse=True)
        order, spare = np.argsort(kinds.ravel(), kind="stable"), self.out.positions
        return np.pad(order, (0, -len(order) % width), constant_values=spare).reshape(-1, width)

    def _taps(self, group: np.ndarray) -> np.ndarray:
        """Each tap that the group uses, and where it reads for each of the group's positions."""
        sources = self.sources[np.where(group < self.out.positions, group, group[0])].T
        (used,) = (sources != OUTSIDE).any(axis=1).nonzero()
        return np.column_stack([used, self.source.offsets(sources[used])])


def _rows(tiles: Sequence[Pointer], offsets: Pointer, width: int) -> list[Pointer]:
    found = [offsets[j] for j in range(width)]
    return [tile + offset for offset in found for tile in tiles]
