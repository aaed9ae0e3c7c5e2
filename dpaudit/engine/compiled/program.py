"""A whole step of a network under cross-entropy, compiled into one loop over the runs.

One run's values stay in the cache from its first product to its last.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np

from dpaudit.engine.compiled import sparse
from dpaudit.engine.compiled.elementary import exp, larger, log
from dpaudit.engine.compiled.frame import MOST_RECORDS, Frame, Operands
from dpaudit.engine.compiled.graph import Graph
from dpaudit.engine.compiled.jit import FLOAT, FLOATS, INT, LANES, VECTORS, Code, Pointer, Value
from dpaudit.engine.compiled.layers import LAYERS, Layer

ProgramOutput = Literal["logits", "losses", "norms", "sum", "sum by tensor"]
"""What a program gives: for each record, or as a clipped sum with one norm or one per tensor."""

_VECTOR_BYTES = 4 * LANES
_CACHE_BYTES = 1 << 20
_MOST_BYTES = 1 << 27


class FrameLayout:
    """The layers of a program, each with its place in the frames."""

    def __init__(self, graph: Graph, size: int, product: ProgramOutput) -> None:
        self.frame = frame = Frame(max(node.channels for node in graph))
        frame.by_tensor = product == "sum by tensor"
        self.learns = product not in ("logits", "losses")
        self.layers: list[Layer] = []
        for node in graph:
            inputs = [self.layers[index] for index in node.inputs]
            skips = bool(inputs) and sparse.suits(node, inputs[0].node)
            kind = sparse.SparseLinear if skips else LAYERS[node.kind]
            self.layers.append(kind(node, inputs, frame, self.learns))
        self.gradients = [one for layer in self.layers for one in layer.gradients]
        self.labels = frame.take(1)
        self.frame_bytes = frame.size * _VECTOR_BYTES
        # Each set of tiles passes over all the parameters, so large models are worth more of them.
        room = min(max(_CACHE_BYTES, size * _VECTOR_BYTES), _MOST_BYTES)
        tiles = min(max(room // self.frame_bytes, 1), MOST_RECORDS // LANES)
        frame.tiles = 1 << tiles.bit_length() - 1


class Program:
    """The compiled step of a network that has `size` parameters."""

    def __init__(self, plan: FrameLayout, size: int, product: ProgramOutput) -> None:
        self.plan, self.size, self.product = plan, size, product
        frame = self.plan.frame
        memory = np.zeros((frame.shared + frame.tiles * frame.size) * LANES + 16, np.float32)
        line = -memory.ctypes.data // 4 % 16  # Vectors must not straddle the cache's lines.
        self._frames = memory[line + frame.shared * LANES :]
        self._kernel = self._written().compiled()

    def each(self, parameters: np.ndarray, inputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """[R, width, B]: each record's logits, or its loss, or its gradient's squared norm."""
        width = self.plan.layers[-1].node.channels if self.product == "logits" else 1
        found = np.empty((len(parameters), width, padded(len(inputs))), np.float32)
        self._run(parameters, inputs, labels, found, 0.0, found)
        return found[..., : len(inputs)]

    def add(
        self,
        parameters: np.ndarray,
        inputs: np.ndarray,
        labels: np.ndarray,
        weights: np.ndarray | None,
        clip: float,
        total: np.ndarray,
    ) -> None:
        """Add the clipped gradients to `total` [R, P], each times its entry of `weights` [R, B]."""
        runs = 1 if weights is None else len(parameters)
        table = np.zeros((runs, 1, padded(len(inputs))), np.float32)
        table[:, 0, : len(inputs)] = 1 if weights is None else weights
        self._run(parameters, inputs, labels, table, clip, total)

    def _run(
        self,
        parameters: np.ndarray,
        inputs: np.ndarray,
        labels: np.ndarray,
        table: np.ndarray,
        clip: float,
        total: np.ndarray,
    ) -> None:
        """`table` [R or 1, width, records] is read or written for each record."""
        step, classes = self.plan.frame.tiles * LANES, labels.astype(np.float32)
        strides = table[0].size * (len(table) > 1), table.shape[2]
        for first in range(0, len(inputs), step):
            records = inputs[first:], classes[first:], min(step, len(inputs) - first)
            runs = parameters, total, len(parameters)
            self._kernel(self._frames, *records, *runs, table[..., first:], *strides, clip)

    def _written(self) -> Code:
        code = Code(VECTORS, FLOATS, FLOATS, INT, FLOATS, FLOATS, INT, FLOATS, INT, INT, FLOAT)
        frames, inputs, labels, count, parameters, total, runs, *rest = code.arguments
        table, run_stride, row_stride, clip = rest
        plan, tiles = self.plan, (count + (LANES - 1)) // LANES

        def call(write: Callable[..., None], run: Value, *others: Value | Pointer) -> None:
            def function(inner: Code, *given: Any) -> None:
                write(Operands(plan.frame, inner, *given[:4]), *given[4:])

            place = run * self.size
            code.call(function, frames, tiles, parameters + place, total + place, *others)

        call(self._load, runs * 0, inputs, labels, count)
        for run in code.range(runs):
            row = table + run * run_stride
            for layer in plan.layers[1:]:
                call(layer.forward, run)
            if self.product == "logits":
                call(self._logits, run, row, row_stride)
                continue
            call(self._loss, run, row)
            for layer in reversed(plan.layers):
                if layer.has_errors:
                    call(functools.partial(_backward, layer), run)
            if plan.learns:
                call(self._clip, run, row, clip)
            for gradients in plan.gradients if self.product != "norms" else ():
                call(gradients.add, run)
        return code

    def _load(self, scope: Operands, inputs: Pointer, labels: Pointer, count: Value) -> None:
        """Deal the records to the lanes. The last one also fills those that are left over."""
        code, image = scope.code, self.plan.layers[0].values
        for slot in code.range(scope.tiles * LANES):
            record = slot.at_most(count - 1)
            tile, lane = scope.tile(slot // LANES), slot % LANES
            (tile + self.plan.labels).floats()[lane] = labels[record]
            for channel in code.range(image.channels):
                source = inputs + (record * image.channels + channel) * image.positions
                for position in code.range(image.positions):
                    (image.row(tile, position) + channel).floats()[lane] = source[position]
        for layer in self.plan.layers:
            layer.load(scope)
        for gradients in self.plan.gradients:
            gradients.prepare(scope)

    def _logits(self, scope: Operands, out: Pointer, stride: Value) -> None:
        image = self.plan.layers[-1].values
        for index in scope.code.range(scope.tiles):
            for unit in scope.code.range(image.channels):
                (out + unit * stride).vectors()[index] = image.row(scope.tile(index), 0)[unit]

    def _loss(self, scope: Operands, out: Pointer) -> None:
        """Give the losses, or else set the logits' errors and start the norms from zero."""
        code, last = scope.code, self.plan.layers[-1]
        numbers = code.table(
            np.arange(last.node.channels, dtype=np.float32).view(np.int32)
        ).floats()

        def units() -> Iterator[Value]:
            return (u + i for u, size in code.blocks(last.node.channels, 5) for i in range(size))

        for index in code.range(scope.tiles):
            tile = scope.tile(index)
            logits, errors = last.values.row(tile, 0), last.errors.row(tile, 0)
            label, top = tile[self.plan.labels], code.variable(logits[0])
            mass, chosen = code.variable(), code.variable()
            for unit in units():
                top[0] = larger(top[0], logits[unit])
            for unit in units():
                chosen[0] = label.equals(numbers[unit]).select(logits[unit], chosen[0])
                errors[unit] = share = exp(logits[unit] - top[0])
                mass[0] += share
            if not self.plan.learns:  # The mass is at least 1, unless it is NaN.
                out.vectors()[index] = (
                    top[0] - chosen[0] + (mass[0] > 0).select(log(mass[0]), mass[0])
                )
                continue
            inverse = 1 / mass[0]
            for unit in units():
                truth = label.equals(numbers[unit]).select(code.vector(-1), 0)
                errors[unit] = errors[unit].times(inverse, truth)
            for slot in scope.frame.slots:
                tile[slot] = code.vector(0)

    def _clip(self, scope: Operands, row: Pointer, clip: Value) -> None:
        """Give the squared norms, or else replace them by their factors times `row`."""
        slots = scope.code.table(scope.frame.slots)
        for index in scope.code.range(scope.tiles):
            for slot in scope.code.range(len(scope.frame.slots)):
                norm = scope.tile(index) + slots[slot]
                if self.product == "norms":
                    row.vectors()[index] = norm[0]
                else:
                    is_short = norm[0] <= clip * clip  # A norm of NaN is not, so it stays in sight.
                    factor = is_short.select(norm[0].constant(1), clip / norm[0].through("sqrt"))
                    norm[0] = factor * row.vectors()[index]


def _backward(layer: Layer, scope: Operands) -> None:
    layer.settle(scope)
    layer.backward(scope)
    for gradients in layer.gradients:
        gradients.measure(scope)


def padded(records: int) -> int:
    return records + -records % LANES


@functools.lru_cache(maxsize=16)
def compiled(graph: Graph, size: int, product: ProgramOutput) -> Program:
    return Program(FrameLayout(graph, size, product), size, product)
