"""A tensor's per-record gradients: their squared norms, and their sum once clipping has them.

They are either kept in full, or by ghost clipping never formed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from dpaudit.engine.compiled.elementary import add_lane_sums, zero_where
from dpaudit.engine.compiled.frame import Frame, Image, Operands
from dpaudit.engine.compiled.graph import OUTSIDE
from dpaudit.engine.compiled.jit import LANES, Code, Pointer, Value
from dpaudit.engine.compiled.products import HELD, SUMS, Lists, Sums, squares

_KEEPING_COST = 12  # Of one kept number, in multiplications: it is stored, fetched and summed.
_ROUNDING = 2.0**-20  # Of a Gram sum's diagonal. It keeps a norm safe when the terms cancel.
_TERMS_AT_ONCE = 64  # Enough to hide the cost of a sum across lanes, and few for the cache.

_Span = tuple[Value, int]
"""The first of some items, and their number."""


class GradientLoops(Protocol):
    """The loops for one tensor, in the order in which a step runs them."""

    def prepare(self, scope: Operands) -> None:
        """Do what is the same for all runs."""

    def measure(self, scope: Operands) -> None:
        """Add each record's squared norm to the tensor's slot."""

    def add(self, scope: Operands) -> None:
        """Add the gradients to the run's sum, each times the factor that is now in the slot."""


class Kept:
    """Per-record gradients that their layer leaves in the frame, from `place` on."""

    def __init__(self, frame: Frame, start: int, size: int, place: int | None = None) -> None:
        self.start, self.size, self.slot = start, size, frame.slot(start)
        self.place = frame.take(size) if place is None else place

    def prepare(self, scope: Operands) -> None:
        pass

    def measure(self, scope: Operands) -> None:
        for tile in scope.each_tile():
            tile[self.slot] += squares(scope.code, tile + self.place, self.size)

    def add(self, scope: Operands) -> None:
        for first, size in scope.code.blocks(self.size, min(LANES, SUMS)):
            sums = Sums(scope.code, size, 1)
            for tile in scope.each_tile():
                gradients = tile + first + self.place
                sums.add((gradients[i] for i in range(size)), [tile[self.slot]])
            target = scope.result + first + self.start
            add_lane_sums([sums[i, 0] for i in range(size)], target, range(size))


@dataclass(frozen=True)
class Weight:
    """A convolution's weight [outputs, channels, taps], with the two images that it joins."""

    start: int
    inputs: Image
    errors: Image
    sources: np.ndarray

    @property
    def columns(self) -> int:
        return self.inputs.channels * self.sources.shape[1]

    @property
    def size(self) -> int:
        return self.errors.channels * self.columns

    @property
    def vector_starts(self) -> np.ndarray:
        """Where each vector of a row starts, with the last one overlapping the one before."""
        return np.minimum(np.arange(0, self.columns, LANES), self.columns - LANES)

    def gradients(self, frame: Frame, is_first: bool) -> GradientLoops:
        """The cheapest way to its gradients. If it `is_first`, all runs have the same inputs."""
        if self.errors.positions == 1:
            is_wide = is_first and self.inputs.positions == self.sources.size == 1
            is_filled = 4 * (-self.columns % LANES) <= self.columns >= LANES
            return (_First if is_wide and is_filled else _Outer)(frame, self)
        grams = sum(image.positions**2 * image.channels for image in (self.inputs, self.errors))
        cost = grams / 2 + self.errors.positions * self.sources.size
        return (_Gram if cost < _KEEPING_COST * self.size else _Formed)(frame, self)


class _Block:
    """A block of a weight's gradient, in registers: some outputs, by some channels and taps."""

    def __init__(
        self, code: Code, weight: Weight, outputs: _Span, channels: _Span, taps: _Span
    ) -> None:
        self.weight, self.outputs, self.channels, self.taps = weight, outputs, channels, taps[1]
        size = weight.sources.shape[1]
        self.start = outputs[0] * weight.columns + channels[0] * size + taps[0]
        self.sums = Sums(code, channels[1] * self.taps, outputs[1])
        self.cells = {
            o * weight.columns + i * size + t: (i * self.taps + t, o)
            for o, i, t in np.ndindex(outputs[1], channels[1], self.taps)
        }
        """From each entry's offset in the weight, past `start`, to its sum."""

    def add(self, tile: Pointer, rows: Iterator[Pointer]) -> None:
        """Add a tile's terms. Each of `rows` says where an error is, and what each tap read."""
        errors, inputs = tile + self.outputs[0], tile + self.channels[0]
        for row in rows:
            error, reads = errors + row[0], [inputs + row[1 + t] for t in range(self.taps)]
            passing = (read[i] for i in range(self.channels[1]) for read in reads)
            self.sums.add(passing, [error[o] for o in range(self.outputs[1])])


def _blocks(code: Code, weight: Weight) -> Iterator[tuple[_Block, Lists, Value]]:
    """A loop over a weight's blocks, each with the list of its terms, as a table and an index."""
    sources, channels = weight.sources, weight.inputs.channels
    taps = 1
    if channels < HELD or (len(sources) == 1 and (sources != OUTSIDE).all()):
        taps = max(n for n in range(1, 2 * HELD + 1) if sources.shape[1] % n == 0)
    groups = {}
    for first in range(0, sources.shape[1], taps):
        reads = sources[:, first : first + taps]
        (used,) = (reads != OUTSIDE).any(axis=1).nonzero()
        if len(used):
            offsets = weight.errors.offsets(used), weight.inputs.offsets(reads[used])
            groups[first] = np.column_stack(offsets)
    firsts, terms = code.table(list(groups)), Lists(code, list(groups.values()))
    for outputs in code.blocks(weight.errors.channels, min(HELD, SUMS // taps)):
        for some in code.blocks(channels, max(1, min(SUMS // outputs[1], 8) // taps)):
            for group in code.range(len(groups)):
                yield _Block(code, weight, outputs, some, (firsts[group], taps)), terms, group


class _Formed(Kept):
    """A small weight that is used at many positions, whose gradients are worth keeping."""

    def __init__(self, frame: Frame, weight: Weight) -> None:
        super().__init__(frame, weight.start, weight.size)
        self.weight = weight

    def measure(self, scope: Operands) -> None:
        for tile in scope.each_tile():
            for block, terms, group in _blocks(scope.code, self.weight):
                block.add(tile, terms.rows(group))
                place, norms = tile + block.start + self.place, [scope.code.vector(0)] * 4
                for offset, cell in block.cells.items():
                    place[offset] = gradient = block.sums[cell]
                    norms = [*norms[1:], gradient.times(gradient, norms[0])]
                tile[self.slot] += sum(norms[1:], norms[0])


class _Ghost:
    """A weight whose clipped sum is one more product, after its errors are scaled."""

    def __init__(self, frame: Frame, weight: Weight) -> None:
        self.weight, self.slot = weight, frame.slot(weight.start)

    def prepare(self, scope: Operands) -> None:
        pass

    def add(self, scope: Operands) -> None:
        self._scale(scope)
        code, step = scope.code, max(1, _TERMS_AT_ONCE // self.weight.errors.positions)
        for first in code.range(scope.tiles, step=step):
            last = (first + step).at_most(scope.tiles)
            for block, terms, group in _blocks(code, self.weight):
                for index in code.range(last, first):
                    block.add(scope.tile(index), terms.rows(group))
                sums = [block.sums[cell] for cell in block.cells.values()]
                target = scope.result + block.start + self.weight.start
                add_lane_sums(sums, target, list(block.cells))

    def _scale(self, scope: Operands) -> None:
        errors = self.weight.errors
        for tile in scope.each_tile():
            factor = tile[self.slot]
            for place in errors.each(scope.code):
                (tile + errors.start)[place] *= factor


class _Outer(_Ghost):
    """A weight with one position. A record's gradient is an outer product, and so is its norm."""

    def measure(self, scope: Operands) -> None:
        errors = self.weight.errors
        for tile in scope.each_tile():
            norm = squares(scope.code, errors.row(tile, 0), errors.channels)
            tile[self.slot] = norm.times(self._input_norm(scope.code, tile), tile[self.slot])

    def _input_norm(self, code: Code, tile: Pointer) -> Value:
        inputs, sources = self.weight.inputs, self.weight.sources
        read = sources[sources != OUTSIDE]
        total, offsets = code.variable(), code.table(inputs.offsets(read))
        for tap in code.range(len(read)):
            total[0] += squares(code, tile + offsets[tap], inputs.channels)
        return total[0]


class _First(_Outer):
    """A wide linear layer on the records themselves.

    These are transposed once for all runs, so that a vector holds LANES features of one record. The
    clipped sum then needs no sum across lanes.
    """

    def __init__(self, frame: Frame, weight: Weight) -> None:
        super().__init__(frame, weight)
        self.starts, self.vectors = weight.vector_starts, len(weight.vector_starts)
        self.norm, self.rows = frame.take(1), frame.take(self.vectors * LANES)

    def prepare(self, scope: Operands) -> None:
        code, starts = scope.code, scope.code.table(self.starts)
        for tile in scope.each_tile():
            tile[self.norm] = super()._input_norm(code, tile)
            for feature in code.range(self.weight.columns):
                source = (self.weight.inputs.row(tile, 0) + feature).floats()
                vector = feature // LANES
                target = (tile + vector * LANES + self.rows).floats() + (feature - starts[vector])
                for lane in range(LANES):
                    target[lane * LANES] = source[lane]

    def _input_norm(self, code: Code, tile: Pointer) -> Value:
        return tile[self.norm]

    def add(self, scope: Operands) -> None:
        self._scale(scope)
        code, weight, starts = scope.code, self.weight, scope.code.table(self.starts)
        for unit, size in code.blocks(weight.errors.channels, SUMS // HELD):
            for vector, held in code.blocks(self.vectors, HELD):
                corner = scope.result + unit * weight.columns + weight.start
                columns = [corner + starts[vector + j] for j in range(held)]
                targets = {
                    (o, j): (columns[j] + o * weight.columns).vectors()
                    for o, j in np.ndindex(size, held)
                }
                for target in targets.values():  # The sum is far away, and can arrive meanwhile.
                    target.prefetch()
                sums = Sums(code, size, held)
                for tile in scope.each_tile():
                    for lane in code.range(LANES):
                        errors = (weight.errors.row(tile, 0) + unit).floats() + lane
                        features = tile + vector * LANES + lane + self.rows
                        passing = (errors[o * LANES] for o in range(size))
                        sums.add(passing, [features[j * LANES] for j in range(held)])
                for cell, target in targets.items():
                    target[0] += sums[cell]


class _Gram(_Ghost):
    """A large weight that is used at a few positions.

    A record's squared norm is the sum, over pairs of positions, of the product of their errors
    times that of their windows. The latter is a sum over the taps of products of input positions.
    """

    def __init__(self, frame: Frame, weight: Weight) -> None:
        super().__init__(frame, weight)
        self.errors, self.inputs = _Pairs(frame, weight.errors), _Pairs(frame, weight.inputs)

    def measure(self, scope: Operands) -> None:
        code, sources = scope.code, self.weight.sources
        first, second = np.triu_indices(len(sources))
        windows = self.inputs.offsets(sources[first], sources[second])
        table = np.column_stack([self.errors.offsets(first, second), windows])
        pairs = Lists(code, [table[first != second], table[first == second]])
        for tile in scope.each_tile():
            self.errors.fill(code, tile)
            self.inputs.fill(code, tile)
            norm, part = code.variable(), code.variable()
            for index in code.range(2):
                norm[0], part[0] = part[0], code.vector(0)
                for pair in pairs.rows(index):
                    window = code.variable()
                    for tap, size in code.blocks(sources.shape[1], 9):
                        terms = [tile[pair[tap + 1 + i]] for i in range(size)]
                        window[0] += sum(terms[1:], terms[0])
                    part[0] = window[0].times(tile[pair[0]], part[0])
            whole = norm[0].times(2, part[0])  # Two different positions count in both orders.
            tile[self.slot] += part[0].times(_ROUNDING, zero_where(whole < 0, whole))


class _Pairs:
    """An image's Gram matrix: the product of each two positions' rows, in square blocks."""

    def __init__(self, frame: Frame, image: Image) -> None:
        self.image, self.side = image, min(HELD, image.positions)
        self.blocks = np.column_stack(np.tril_indices(-(-image.positions // self.side)))
        self.start = frame.take(len(self.blocks) * self.side**2)

    def offsets(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Where the products of these positions are. In the padding they are the frame's zeros."""
        low = np.minimum(first, second)
        (row, i), (column, j) = divmod(np.maximum(first, second), self.side), divmod(low, self.side)
        place = ((row * (row + 1) // 2 + column) * self.side + i) * self.side + j
        return np.where(low == OUTSIDE, 0, self.start + place)

    def fill(self, code: Code, tile: Pointer) -> None:
        side = self.side
        positions = (side * self.blocks[..., None] + np.arange(side)).clip(
            0, self.image.positions - 1
        )
        table = code.table(self.image.offsets(positions))
        for block in code.range(len(self.blocks)):
            rows = [tile + table[block * 2 * side + i] for i in range(2 * side)]
            sums = Sums(code, side, side)
            for channel in code.range(self.image.channels):
                sums.add((r[channel] for r in rows[:side]), [r[channel] for r in rows[side:]])
            for i, j in np.ndindex(side, side):
                (tile + block * side**2 + self.start)[i * side + j] = sums[i, j]
