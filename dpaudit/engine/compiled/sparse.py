"""A first linear layer that skips the zeros of its inputs, such as a picture's background.

All runs share the batch, so its nonzero entries are listed once: by record for the forward product,
and by feature for the clipped sum. Here a vector holds LANES units, and not records.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from dpaudit.engine.compiled.elementary import transposed
from dpaudit.engine.compiled.frame import MOST_RECORDS, Frame, Operands
from dpaudit.engine.compiled.gradients import Weight
from dpaudit.engine.compiled.graph import Node
from dpaudit.engine.compiled.jit import LANES, REGISTERS, Index, Pointer, Value
from dpaudit.engine.compiled.layers import Layer
from dpaudit.engine.compiled.products import Sums, squares

_UNITS_AT_ONCE = 64
_BLOCK_FLOATS = 6144  # The dense factor's rows are taken in blocks that fit the first cache.
_CHAINS = 8  # Independent sums, to hide the latency of each addition.
_BAND = 2  # Rows that share a list. They gain a few zeros, and load the dense factor once.
_ENTRY = 1 + _BAND
_FEATURES = range(32, 4097)


def suits(node: Node, before: Node) -> bool:
    """Whether `node` is a linear layer, of a size that gains, on inputs with many zeros."""
    group = min(node.channels, _UNITS_AT_ONCE)
    fits = group >= 32 and group % LANES == 0 and node.channels % group == 0
    is_linear = node.kind == "convolution" and not before.sides
    return before.is_sparse and is_linear and fits and before.channels in _FEATURES


class _Matrix:
    """A sparse matrix, as a list of (place, values) for each block of columns and band of rows.

    It multiplies a dense factor of `width` vectors a row, which the caller puts in `factor`.
    """

    def __init__(self, frame: Frame, rows: int, columns: int, width: int) -> None:
        self.width, self.step = width, -(-_CHAINS // (width * _BAND))
        self.block = _BLOCK_FLOATS // (width * LANES) // LANES * LANES
        lists, entries = rows // _BAND * -(-columns // self.block), rows // _BAND * columns
        self._edges = frame.share(lists // LANES + 1)
        self._entries = frame.share(_ENTRY * (entries + (lists + 1) * self.step) // LANES + 1)
        self.factor, self.product = frame.share(self.block * width), frame.share(rows * width)

    def fill(
        self, scope: Operands, rows: Value, columns: Value, entry: Callable[[Value, Value], Value]
    ) -> None:
        """List the nonzero values of `entry(row, column)`, padding each list to whole steps."""
        code, (edges, places, values) = scope.code, self._tables(scope)
        count, stride = code.variable(rows.constant(0)), _ENTRY * self.step
        for block, first, last in self._blocks(scope, columns):
            for row in code.range(rows, step=_BAND):
                for column in code.range(last, first):
                    places[count[0]] = (column - first) * (self.width * LANES)
                    band = [entry(row + j, column) for j in range(_BAND)]
                    for j, value in enumerate(band):
                        values[count[0] + j] = value
                    is_empty = functools.reduce(operator.and_, (v.equals(0) for v in band))
                    count[0] = is_empty.select(count[0], count[0] + _ENTRY)
                for spare in range(stride - _ENTRY):
                    places[count[0] + spare] = rows.constant(0)
                count[0] = (count[0] + (stride - 1)) // stride * stride
                edges[(block * rows + row) // _BAND + 1] = count[0]

    def multiply(
        self, scope: Operands, rows: Value, columns: Value
    ) -> Iterator[tuple[Value, Value]]:
        """Set `product`. It first yields each block's columns, whose rows go into `factor`."""
        code, (edges, places, values) = scope.code, self._tables(scope)
        factor = (scope.frames + self.factor).floats()
        for block, first, last in self._blocks(scope, columns):
            yield first, last
            for row in code.range(rows, step=_BAND):
                edge = edges + (block * rows + row) // _BAND
                turns = [Sums(code, _BAND, self.width) for _ in range(self.step)]
                for entry in code.range(edge[1], edge[0], _ENTRY * self.step):
                    for turn, sums in enumerate(turns):
                        dense = (factor + (places + entry)[_ENTRY * turn]).vectors()
                        band = ((values + entry)[_ENTRY * turn + j] for j in range(_BAND))
                        sums.add(band, [dense[i] for i in range(self.width)])
                for j, i in np.ndindex(_BAND, self.width):
                    out = scope.frames + (row + j) * self.width + i + self.product
                    out[0] = sum((sums[j, i] for sums in turns), (block > 0).select(out[0], 0))

    def _blocks(self, scope: Operands, columns: Value) -> Iterator[tuple[Value, Value, Value]]:
        for first in scope.code.range(columns, step=self.block):
            yield first // self.block, first, (first + self.block).at_most(columns)

    def _tables(self, scope: Operands) -> tuple[Pointer, Pointer, Pointer]:
        entries = scope.frames + self._entries
        return (scope.frames + self._edges).integers(), entries.integers(), entries.floats() + 1


class SparseLinear(Layer):
    """The layer, which is also its weight's `Gradients`, by ghost clipping."""

    def __init__(self, node: Node, inputs: Sequence[Layer], frame: Frame, learns: bool) -> None:
        super().__init__(node, inputs, frame, learns)
        assert node.weight is not None
        self.weight = Weight(node.weight, inputs[0].values, self.errors, self._sources)
        most = min(_UNITS_AT_ONCE, REGISTERS // 4 * LANES)
        self.units = max(u for u in range(LANES, most + 1, LANES) if node.channels % u == 0)
        # Where the last vector of features overlaps the one before, it reads zeros.
        self.starts = self.weight.vector_starts
        real = (self.starts[:, None] + np.arange(LANES)).ravel()
        is_new = real >= np.arange(len(real)) // LANES * LANES
        self.features = np.where(is_new, self.weight.inputs.start + real, 0)
        self.by_record = _Matrix(frame, MOST_RECORDS, len(real), self.units // LANES)
        if learns:
            self.by_feature = _Matrix(frame, len(real), MOST_RECORDS, self.units // LANES)
            self.norm, self.slot = frame.take(1), frame.slot(node.weight)
            self.gradients.append(self)

    def load(self, scope: Operands) -> None:
        self.by_record.fill(scope, *self._sizes(scope), self._reader(scope))

    def prepare(self, scope: Operands) -> None:
        read, inputs = self._reader(scope), self.weight.inputs
        self.by_feature.fill(scope, *self._sizes(scope)[::-1], lambda f, r: read(r, f))
        for tile in scope.each_tile():
            tile[self.norm] = squares(scope.code, inputs.row(tile, 0), inputs.channels)

    def forward(self, scope: Operands) -> None:
        code, matrix, starts = scope.code, self.by_record, scope.code.table(self.starts)
        for unit in code.range(self.node.channels, step=self.units):
            for first, last in matrix.multiply(scope, *self._sizes(scope)):
                for i in code.range(matrix.width):
                    for feature in code.range(last, first, LANES):
                        rows = self._rows(scope.model, unit + i * LANES, starts[feature // LANES])
                        for row in rows:  # The next block can arrive meanwhile.
                            (row.floats() + matrix.block).prefetch()
                        column = self._column(scope, matrix.factor, feature - first, i)
                        for place, vector in zip(column, transposed(rows), strict=True):
                            place[0] = vector
            for index in code.range(scope.tiles):
                for i in code.range(matrix.width):
                    first = unit + i * LANES
                    out = self.values.row(scope.tile(index), 0) + first
                    column = self._column(scope, matrix.product, index * LANES, i)
                    for j, vector in enumerate(transposed(column)):
                        out[j] = self.activate(self._shifted(scope, first + j, vector))

    def measure(self, scope: Operands) -> None:
        for tile in scope.each_tile():
            norm = squares(scope.code, self.errors.row(tile, 0), self.node.channels)
            tile[self.slot] = norm.times(tile[self.norm], tile[self.slot])

    def add(self, scope: Operands) -> None:
        code, matrix, starts = scope.code, self.by_feature, scope.code.table(self.starts)
        for unit in code.range(self.node.channels, step=self.units):
            for first, last in matrix.multiply(scope, *self._sizes(scope)[::-1]):
                for record in code.range(last, first, LANES):
                    tile = scope.tile(record // LANES)
                    for i in code.range(matrix.width):
                        errors = self.errors.row(tile, 0) + unit + i * LANES
                        column = self._column(scope, matrix.factor, record - first, i)
                        for j, vector in enumerate(transposed([errors + j for j in range(LANES)])):
                            column[j][0] = vector * (tile + self.slot).floats()[j]
            for i in code.range(matrix.width):
                for index in code.range(len(self.starts)):
                    column = self._column(scope, matrix.product, index * LANES, i)
                    rows = self._rows(scope.result, unit + i * LANES, starts[index])
                    for row, vector in zip(rows, transposed(column), strict=True):
                        (row + 2).prefetch()
                        row[0] += vector

    def _sizes(self, scope: Operands) -> tuple[Value, Value]:
        """The numbers of records and of features."""
        return scope.tiles * LANES, scope.tiles.constant(len(self.features))

    def _reader(self, scope: Operands) -> Callable[[Value, Value], Value]:
        """The function from a record and a feature to the input's value."""
        features = scope.code.table(self.features)
        return lambda r, f: (scope.tile(r // LANES) + features[f]).floats()[r % LANES]

    def _rows(self, parameters: Pointer, unit: Value, feature: Value) -> list[Pointer]:
        """A square of the weight, as a vector of features for each of LANES units."""
        corner = parameters + unit * self.weight.columns + feature + self.weight.start
        return [(corner + j * self.weight.columns).vectors() for j in range(LANES)]

    def _column(self, scope: Operands, start: int, row: Index, i: Value) -> list[Pointer]:
        """The i-th vector of each of LANES rows, in a dense matrix with a row of units."""
        width = self.units // LANES
        corner = scope.frames + row * width + i + start
        return [corner + j * width for j in range(LANES)]
