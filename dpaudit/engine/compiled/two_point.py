"""The losses on both sides of each run's parameters, along several directions, in one loop.

The first layer is linear in its weights, so K + 1 of its products serve all 2K points.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from dpaudit.engine.compiled.frame import Image, Operands
from dpaudit.engine.compiled.graph import Graph
from dpaudit.engine.compiled.jit import FLOAT, FLOATS, INT, LANES, VECTORS, Code, Pointer, Value
from dpaudit.engine.compiled.layers import ACTIVATIONS
from dpaudit.engine.compiled.program import FrameLayout, Program, padded

_WIDE = 256  # With fewer inputs, and no backward pass, skipping their zeros does not pay.


def suits(graph: Graph) -> bool:
    return graph[1].kind == "convolution"


class TwoPoint(Program):
    def __init__(self, graph: Graph, size: int) -> None:
        if graph[0].channels < _WIDE:
            graph = dataclasses.replace(graph[0], is_sparse=False), *graph[1:]
        plan, first = FrameLayout(graph, size, "losses"), graph[1]
        self._centre, self._move = (plan.frame.image(first.positions, first.channels) for _ in "ab")
        self._point = np.zeros(size, np.float32)
        super().__init__(plan, size, "losses")

    def slopes(
        self,
        parameters: np.ndarray,
        inputs: np.ndarray,
        labels: np.ndarray,
        directions: np.ndarray,
        smoothing: float,
    ) -> np.ndarray:
        """[R, K, B]: the central differences along `directions` [R, K, P]."""
        runs, count, _ = directions.shape
        table = np.empty((runs, count, 2, padded(len(inputs))), np.float32)
        step, classes = self.plan.frame.tiles * LANES, labels.astype(np.float32)
        for first in range(0, len(inputs), step):
            records = inputs[first:], classes[first:], min(step, len(inputs) - first)
            points = parameters, runs, directions, count, smoothing, self._point
            self._kernel(self._frames, *records, *points, table[..., first:], table.shape[3])
        ahead, behind = table[..., : len(inputs)].transpose(2, 0, 1, 3)
        with np.errstate(all="ignore"):
            return (ahead - behind) * np.float32(0.5 / smoothing)

    def _written(self) -> Code:
        code = Code(
            VECTORS, FLOATS, FLOATS, INT, FLOATS, INT, FLOATS, INT, FLOAT, FLOATS, FLOATS, INT
        )
        frames, inputs, labels, records, parameters, runs, directions, count, *rest = code.arguments
        smoothing, point, table, stride = rest
        tiles = (records + (LANES - 1)) // LANES

        def call(write: Callable[..., None], model: Pointer, *others: Value | Pointer) -> None:
            def function(inner: Code, *given: Any) -> None:
                write(Operands(self.plan.frame, inner, *given[:4]), *given[4:])

            code.call(function, frames, tiles, model, point, *others)

        call(self._load, parameters, inputs, labels, records)
        for run in code.range(runs):
            call(self._first_product(self._centre), model := parameters + run * self.size)
            for index in code.range((run + 1) * count, run * count):
                call(self._first_product(self._move), direction := directions + index * self.size)
                for side in code.range(2):
                    call(self._step, model, direction, (side > 0).select(smoothing * -1, smoothing))
                    for layer in self.plan.layers[2:]:
                        call(layer.forward, point)
                    call(self._loss, point, table + (index * 2 + side) * stride)
        return code

    def _first_product(self, into: Image) -> Callable[[Operands], None]:
        layer = copy.copy(self.plan.layers[1])
        layer.values, layer.activate = into, ACTIVATIONS[None][0]
        return layer.forward

    def _step(self, scope: Operands, direction: Pointer, step: Value) -> None:
        """Set the first layer's values at one point, and its other parameters in `scope.result`."""
        code, first = scope.code, self.plan.layers[1]
        for tile in scope.each_tile():
            for place in first.values.each(code):
                centre, move = ((tile + one.start)[place] for one in (self._centre, self._move))
                (tile + first.values.start)[place] = first.activate(move.times(step, centre))
        weight = first.weight  # type: ignore[attr-defined]
        for start, stop in ((0, weight.start), (weight.start + weight.size, self.size)):
            whole = stop - (stop - start) % LANES
            for i in code.range(whole, start, LANES):
                out, old, moved = (
                    (p + i).vectors() for p in (scope.result, scope.model, direction)
                )
                out[0] = moved[0].times(step, old[0])
            for i in code.range(stop, whole):
                scope.result[i] = direction[i] * step + scope.model[i]


compiled = functools.lru_cache(maxsize=8)(TwoPoint)
