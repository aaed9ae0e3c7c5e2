"""The forward and backward loops of each kind of layer."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from dpaudit.engine.compiled.elementary import larger, tanh, zero_where
from dpaudit.engine.compiled.frame import Frame, Operands
from dpaudit.engine.compiled.gradients import GradientLoops, Kept, Weight
from dpaudit.engine.compiled.graph import OUTSIDE, Node
from dpaudit.engine.compiled.jit import Code, Index, Pointer, Value
from dpaudit.engine.compiled.products import Product, readers_of

ACTIVATIONS: dict[str | None, tuple[Callable[[Value], Value], Callable[[Value, Value], Value]]] = {
    None: (lambda x: x, lambda y, error: error),
    # Adding 0 keeps LLVM from storing the error through a mask, which is slow on AMD's processors.
    "relu": (lambda x: larger(x.constant(0), x), lambda y, error: zero_where(y <= 0, error) + 0),
    "tanh": (tanh, lambda y, error: error * (1 - y * y)),
}
"""Each function, and the error before it, from its output `y` and the error after it."""


class Layer:
    """A node with its images in the frame. This base is the input, which computes nothing."""

    def __init__(self, node: Node, inputs: Sequence["Layer"], frame: Frame, learns: bool) -> None:
        self.node, self.inputs = node, inputs
        self.activate, self._pull_back = ACTIVATIONS[node.activation]
        self.values = frame.image(node.positions, node.channels)
        has_parameters = node.weight is not None or node.bias is not None
        self.has_errors: bool = learns and (has_parameters or any(i.has_errors for i in inputs))
        self.errors = frame.image(node.positions, node.channels) if self.has_errors else self.values
        self.gradients: list[GradientLoops] = []
        self._bias: Kept | None = None
        self._is_reached = False
        if node.bias is not None and learns:  # With one position, its gradient is the error.
            place = self.errors.start if node.positions == 1 else None
            self._bias = Kept(frame, node.bias, node.channels, place)
            self.gradients.append(self._bias)

    def load(self, scope: Operands) -> None:
        """Do what its forward pass needs that is the same for all runs."""

    def forward(self, scope: Operands) -> None:
        """Set its values."""

    def backward(self, scope: Operands) -> None:
        """Hand its errors, once they are settled, on to its inputs."""

    def settle(self, scope: Operands) -> None:
        """Take its errors back through its activation, and sum them for its bias."""
        code, node = scope.code, self.node
        if node.activation is None and (self._bias is None or node.positions == 1):
            return
        for tile in scope.each_tile():
            for first, size in code.blocks(node.channels, 8):
                sums = [code.variable() for _ in range(size)]
                for position in code.range(node.positions):
                    values = self.values.row(tile, position) + first
                    errors = self.errors.row(tile, position) + first
                    for i, cell in enumerate(sums):
                        errors[i] = error = self._pull_back(values[i], errors[i])
                        cell[0] += error
                if self._bias and node.positions > 1:
                    for i, cell in enumerate(sums):
                        (tile + first + self._bias.place)[i] = cell[0]

    def receiver(self) -> Callable[[Pointer, Value], None]:
        """How one more later layer stores its errors for this one: the first sets, the rest add."""
        adds, self._is_reached = self._is_reached, True

        def store(place: Pointer, error: Value) -> None:
            place[0] = place[0] + error if adds else error

        return store

    def clear(self, scope: Operands) -> None:
        """Make its errors ready to be added to."""
        if not self._is_reached:
            self._is_reached = True
            for tile in scope.each_tile():
                for place in self.errors.each(scope.code):
                    (tile + self.errors.start)[place] = scope.code.vector(0)

    def _shifted(self, scope: Operands, channel: Index, value: Value) -> Value:
        return value if self.node.bias is None else value + (scope.model + channel)[self.node.bias]

    @property
    def _sources(self) -> np.ndarray:
        assert self.node.window is not None
        return self.node.window.sources(self.inputs[0].node.sides)


class Convolution(Layer):
    """A convolution in any number of dimensions, or a linear layer."""

    def __init__(self, node: Node, inputs: Sequence[Layer], frame: Frame, learns: bool) -> None:
        super().__init__(node, inputs, frame, learns)
        assert node.weight is not None
        self.weight = Weight(node.weight, inputs[0].values, self.errors, self._sources)
        if learns:  # It follows the bias, because it may scale the errors.
            self.gradients.append(self.weight.gradients(frame, inputs[0].node.kind == "input"))

    def forward(self, scope: Operands) -> None:
        def store(place: Pointer, channel: Index, value: Value) -> None:
            place[0] = self.activate(self._shifted(scope, channel, value))

        weight = self.weight
        strides = weight.columns, weight.sources.shape[1]
        Product(weight.inputs, self.values, weight.sources, weight.start, strides).write(
            scope, store
        )

    def backward(self, scope: Operands) -> None:
        weight, before = self.weight, self.inputs[0]
        if before.has_errors:
            store, strides = before.receiver(), (weight.sources.shape[1], weight.columns)
            readers = readers_of(weight.sources, before.errors.positions)
            product = Product(self.errors, before.errors, readers, weight.start, strides)
            product.write(scope, lambda place, channel, error: store(place, error))


class Sum(Layer):
    """The sum of its inputs, as in a residual connection. With one, it is only an activation."""

    def forward(self, scope: Operands) -> None:
        for tile in scope.each_tile():
            for place in self.values.each(scope.code):
                terms = [(tile + layer.values.start)[place] for layer in self.inputs]
                (tile + self.values.start)[place] = self.activate(sum(terms[1:], terms[0]))

    def backward(self, scope: Operands) -> None:
        stores = [(layer.errors, layer.receiver()) for layer in self.inputs if layer.has_errors]
        for tile in scope.each_tile():
            for place in self.errors.each(scope.code):
                error = (tile + self.errors.start)[place]
                for errors, store in stores:
                    store(tile + errors.start + place, error)


class Pooling(Layer):
    """The largest value in each window, or their mean."""

    def forward(self, scope: Operands) -> None:
        code, before = scope.code, self.inputs[0]
        for tile in scope.each_tile():
            for position in code.range(self.node.positions):
                taps, out = self._taps(code, tile, position), self.values.row(tile, position)
                for channel in code.range(self.node.channels):
                    terms = [(tap + channel)[before.values.start] for tap in taps]
                    if self.node.kind == "max":
                        out[channel] = functools.reduce(_larger_or_nan, terms)
                    else:
                        out[channel] = sum(terms[1:], terms[0]) * (1 / len(terms))

    def backward(self, scope: Operands) -> None:
        code, before = scope.code, self.inputs[0]
        before.clear(scope)
        for tile in scope.each_tile():
            for position in code.range(self.node.positions):
                taps = self._taps(code, tile, position)
                for channel in code.range(self.node.channels):
                    error = self.errors.row(tile, position)[channel]
                    pooled = self.values.row(tile, position)[channel]
                    for tap in taps:
                        if self.node.kind == "max":  # Of equal values the first takes it all.
                            chosen = (tap + channel)[before.values.start].equals(pooled)
                            share, error = chosen.select(error, 0), zero_where(chosen, error)
                        else:
                            share = error * (1 / len(taps))
                        (tap + channel)[before.errors.start] += share

    def _taps(self, code: Code, tile: Pointer, position: Value) -> list[Pointer]:
        """A window's rows, in an image that starts at 0. Padding repeats the first real one."""
        sources = self._sources
        first = np.take_along_axis(sources, (sources != OUTSIDE).argmax(1, keepdims=True), 1)
        table = code.table(np.where(sources == OUTSIDE, first, sources) * self.values.pitch)
        return [tile + (table + position * sources.shape[1])[t] for t in range(sources.shape[1])]


class GroupNorm(Layer):
    """Each group of channels brought to mean 0 and variance 1, and then scaled and shifted.

    Every pass runs along the rows, with each channel's statistics in rows of their own.
    """

    def __init__(self, node: Node, inputs: Sequence[Layer], frame: Frame, learns: bool) -> None:
        super().__init__(node, inputs, frame, learns)
        assert node.weight is not None and node.bias is not None
        self.weight = node.weight
        self.means, self.scales, self.levels, self.slopes = (
            frame.take(node.channels) for _ in range(4)
        )
        if learns:
            self.stretch = Kept(frame, node.weight, node.channels)
            self.gradients.append(self.stretch)

    def forward(self, scope: Operands) -> None:
        for tile in scope.each_tile():
            self._forward(scope, tile)

    def backward(self, scope: Operands) -> None:
        store = self.inputs[0].receiver()
        for tile in scope.each_tile():
            self._backward(scope, tile, store)

    def _forward(self, scope: Operands, tile: Pointer) -> None:
        code, before = scope.code, self.inputs[0].values
        self._sum(code, tile, self.means, lambda channel, p: before.row(channel, p)[0])
        self._pool(code, tile, self.means)
        self._sum(code, tile, self.scales, lambda channel, p: _square(self._centred(channel, p)))
        self._pool(code, tile, self.scales, lambda v: 1 / (v + self.node.epsilon).through("sqrt"))
        for position in code.range(self.node.positions):
            for index in code.range(self.node.channels):
                channel = tile + index
                factor = channel[self.scales] * (scope.model + index)[self.weight]
                shifted = self._shifted(scope, index, self._centred(channel, position) * factor)
                self.values.row(channel, position)[0] = self.activate(shifted)

    def _backward(
        self, scope: Operands, tile: Pointer, store: Callable[[Pointer, Value], None]
    ) -> None:
        code, before, stretch = scope.code, self.inputs[0], self.stretch.place
        assert self._bias is not None
        self._sum(code, tile, stretch, lambda c, p: self._centred(c, p) * self.errors.row(c, p)[0])
        for index in code.range(self.node.channels):
            channel, weight = tile + index, (scope.model + index)[self.weight]
            channel[stretch] *= channel[self.scales]
            channel[self.levels] = channel[self._bias.place] * weight
            channel[self.slopes] = channel[stretch] * channel[self.scales] * weight
        if before.has_errors:
            self._pool(code, tile, self.levels)
            self._pool(code, tile, self.slopes)
            for position in code.range(self.node.positions):
                for index in code.range(self.node.channels):
                    channel = tile + index
                    error = (
                        self.errors.row(channel, position)[0] * (scope.model + index)[self.weight]
                    )
                    centred = self._centred(channel, position)
                    error -= centred.times(channel[self.slopes], channel[self.levels])
                    store(before.errors.row(channel, position), error * channel[self.scales])

    def _centred(self, channel: Pointer, position: Value) -> Value:
        return self.inputs[0].values.row(channel, position)[0] - channel[self.means]

    def _sum(
        self, code: Code, tile: Pointer, row: int, term: Callable[[Pointer, Value], Value]
    ) -> None:
        """Set `row` to each channel's sum of `term(the tile moved to that channel, position)`."""
        for index in code.range(self.node.channels):
            (tile + index)[row] = code.vector(0)
        for position in code.range(self.node.positions):
            for index in code.range(self.node.channels):
                (tile + index)[row] += term(tile + index, position)

    def _pool(
        self, code: Code, tile: Pointer, row: int, then: Callable[[Value], Value] = lambda x: x
    ) -> None:
        """Replace the channels' sums in `row` by `then` of their group's mean."""
        width = self.node.channels // self.node.groups
        for first in code.range(self.node.channels, step=width):
            total, group = code.variable(), tile + first + row
            for index in code.range(width):
                total[0] += group[index]
            result = then(total[0] / (width * self.node.positions))
            for index in code.range(width):
                group[index] = result


def _larger_or_nan(first: Value, second: Value) -> Value:
    return first.equals(first).select(larger(first, second), first)


def _square(x: Value) -> Value:
    return x * x


LAYERS: dict[str, type[Layer]] = {
    "input": Layer,
    "convolution": Convolution,
    "norm": GroupNorm,
    "max": Pooling,
    "mean": Pooling,
    "sum": Sum,
}
