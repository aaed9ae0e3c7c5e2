"""Reading a module as a graph for the compiler, by watching the torch functions that it calls."""

import dataclasses
import pickle
import random
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dpaudit.engine.compiled.graph import Graph, Node, Sizes, Window, per_axis
from dpaudit.engine.layout import Layout

_MOST_POOLED = 64  # A pooling's taps are written out one by one.
_SPARSE = 0.7  # The share of nonzero inputs below which skipping the others is faster.
_SHAPE_QUERIES = {"size", "dim", "numel", "__len__", "shape", "ndim", "dtype", "device"}
_RULES = {
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), "convolution"),
    **dict.fromkeys(("max_pool1d", "max_pool2d", "max_pool3d"), "max_pool"),
    **dict.fromkeys(("avg_pool1d", "avg_pool2d", "avg_pool3d"), "avg_pool"),
    **{f"adaptive_avg_pool{axes}d": "global_pool" for axes in (1, 2, 3)},
    **dict.fromkeys(("flatten", "unflatten", "view", "reshape", "contiguous"), "reshape"),
    **dict.fromkeys(("squeeze", "unsqueeze"), "reshape"),
    **dict.fromkeys(("add", "add_", "__add__", "__iadd__"), "add"),
    **{f"{name}{end}": name for name in ("relu", "tanh") for end in ("", "_")},
    **{name: name for name in ("linear", "group_norm", "dropout", "log_softmax")},
}


class _Unsupported(Exception):
    """The module does something that the compiler has no loop for."""


def _require(condition: object) -> None:
    if not condition:
        raise _Unsupported


def record(module: nn.Module, inputs: Tensor) -> Graph | None:
    """The graph of `module` on a batch like `inputs`, if it has one. The caller verifies it."""
    if any(m._backward_hooks or m._backward_pre_hooks for m in module.modules()):
        return None
    graphs = set()
    try:
        before = _random_state(module)
        for training in (True, True, False):  # It must do the same in every call.
            recorder = _Recorder(module, given := inputs[:1].clone())
            with torch.enable_grad(), recorder:
                output = module.train(training)(given)
            graphs.add(recorder.graph(output))
    except Exception:  # The user's own errors surface on the other paths.
        return None
    if len(graphs) > 1 or _random_state(module) != before:
        return None
    first, *layers = graphs.pop()
    is_sparse = int(inputs.count_nonzero()) < _SPARSE * inputs.numel()
    return dataclasses.replace(first, is_sparse=is_sparse), *layers


def _random_state(module: nn.Module) -> bytes:
    """The state of Python's and NumPy's generators, and of any that the module holds."""
    kinds = random.Random, np.random.RandomState, np.random.Generator
    own = [
        value for m in module.modules() for value in vars(m).values() if isinstance(value, kinds)
    ]
    return pickle.dumps((random.getstate(), np.random.get_state(), own))  # noqa: NPY002


class _Recorder(TorchFunctionMode):
    """A torch function mode that makes a node of each call. A rule takes its result first."""

    def __init__(self, module: nn.Module, given: Tensor) -> None:
        super().__init__()
        starts = Layout.of(module).starts
        self.unused = {id(module.get_parameter(name)): start for name, start in starts.items()}
        self.nodes = [Node("input", (), given.numel())]
        self.places = {id(given): 0}
        self.seen = [given]  # Holding a tensor keeps its id its own.
        self.last: Tensor | None = None
        """The result of a log-softmax, which cross-entropy does not notice if it comes last."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        result = func(*args, **(kwargs or {}))
        if name not in _SHAPE_QUERIES:
            _require(torch.is_grad_enabled() and self.last is None and len(result) == 1)
            _require("pool" not in name or args[0].dim() == int(name[-2]) + 2)
            place = getattr(self, f"_{_RULES[name]}")(result, *args, **(kwargs or {}))
            if result is args[0] and place != self.places[id(result)]:  # Its views change too.
                memory = result.data_ptr()
                self.seen = [other for other in self.seen if other.data_ptr() != memory]
                self.places = {id(other): self.places[id(other)] for other in self.seen}
            self.places[id(result)] = place
            self.seen.append(result)
        return result

    def graph(self, output: Tensor) -> Graph:
        """The nodes, with each activation joined to the layer before it where that is safe."""
        reads = [place for node in self.nodes for place in node.inputs]
        _require(self.places[id(output)] == len(self.nodes) - 1 == len(set(reads)))
        _require(output.dim() == 2 and self.nodes[-1].positions == 1 and output.requires_grad)
        _require(self.last is None or self.last is output)
        kept: list[Node] = []
        places: list[int] = []
        for node in self.nodes:
            inputs = tuple(places[place] for place in node.inputs)
            before = (
                kept[inputs[0]] if node.activation and reads.count(node.inputs[0]) == 1 else None
            )
            if before and before.kind in ("convolution", "norm", "sum") and not before.activation:
                kept[inputs[0]] = dataclasses.replace(before, activation=node.activation)
                places.append(inputs[0])
            else:
                places.append(len(kept))
                kept.append(dataclasses.replace(node, inputs=inputs))
        return *kept[:-1], dataclasses.replace(kept[-1], is_normalised=self.last is not None)

    def _node(self, kind: Any, result: Tensor, *inputs: int, **fields: Any) -> int:
        self.nodes.append(Node(kind, inputs, result.shape[1], tuple(result.shape[2:]), **fields))
        return len(self.nodes) - 1

    def _image(self, value: Tensor, axes: int | None = None) -> int:
        """The node of `value`, which must be channels and then sides. The input takes any shape."""
        place, shape = self.places[id(value)], (value.shape[1], tuple(value.shape[2:]))
        _require(axes in (None, len(shape[1])))
        if len(self.nodes) == 1:
            self.nodes[0] = Node("input", (), *shape)
        _require((self.nodes[place].channels, self.nodes[place].sides) == shape)
        return place

    def _starts(self, weight: Tensor, bias: Tensor | None) -> dict[str, int | None]:
        """Where the two lie. Each must be trainable, and not used before."""
        _require(bias is None or bias.shape == weight.shape[:1])
        found = None if bias is None else self.unused.pop(id(bias))
        return {"weight": self.unused.pop(id(weight)), "bias": found}

    def _linear(
        self, result: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> int:
        _require(input.dim() == weight.dim() == 2)
        place = self.places[id(input)]
        window = Window.whole(self.nodes[place].sides)
        return self._node("convolution", result, place, window=window, **self._starts(weight, bias))

    def _convolution(
        self,
        result: Tensor,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> int:
        _require(groups == 1)
        window = Window.of(tuple(weight.shape[2:]), stride, padding, dilation)
        place = self._image(input, weight.dim() - 2)
        _require((window.sources(self.nodes[place].sides) >= 0).any())
        return self._node("convolution", result, place, window=window, **self._starts(weight, bias))

    def _group_norm(
        self,
        result: Tensor,
        input: Tensor,
        num_groups: int,
        weight: Tensor,
        bias: Tensor,
        eps: float = 1e-5,
    ) -> int:
        _require(bias is not None)
        fields = {"groups": num_groups, "epsilon": eps, **self._starts(weight, bias)}
        return self._node("norm", result, self._image(input), **fields)

    def _max_pool(
        self,
        result: Tensor,
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> int:
        kernel = per_axis(kernel_size, input.dim() - 2)
        window = Window.of(kernel, stride or kernel, padding, dilation)
        return self._pool("max", result, input, window)

    def _avg_pool(
        self,
        result: Tensor,
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> int:
        _require(divisor_override is None and not np.any(padding))
        kernel = per_axis(kernel_size, input.dim() - 2)
        return self._pool("mean", result, input, Window.of(kernel, stride or kernel, 0, 1))

    def _global_pool(self, result: Tensor, input: Tensor, output_size: Any) -> int:
        return self._pool("mean", result, input, Window.whole(tuple(input.shape[2:])))

    def _pool(self, kind: str, result: Tensor, input: Tensor, window: Window) -> int:
        sides: Sizes = tuple(input.shape[2:])
        positions, taps = window.sources(sides).shape
        _require(taps <= _MOST_POOLED and result.shape[1] == input.shape[1])
        _require(result[0, 0].numel() == positions)
        return self._node(kind, result, self._image(input), window=window)

    def _add(self, result: Tensor, input: Tensor, other: Tensor) -> int:
        _require(input.shape == other.shape)
        return self._node("sum", result, self._image(input), self._image(other))

    def _relu(self, result: Tensor, input: Tensor, inplace: bool = False) -> int:
        return self._activation("relu", input)

    def _tanh(self, result: Tensor, input: Tensor) -> int:
        return self._activation("tanh", input)

    def _activation(self, name: Literal["relu", "tanh"], input: Tensor) -> int:
        before = self.nodes[place := self.places[id(input)]]
        self.nodes.append(Node("sum", (place,), before.channels, before.sides, activation=name))
        return len(self.nodes) - 1

    def _reshape(self, result: Tensor, input: Tensor, *shape: Any, **named: Any) -> int:
        _require(result.dtype == input.dtype)
        return self.places[id(input)]

    def _dropout(
        self, result: Tensor, input: Tensor, p: float, training: bool, inplace: bool = False
    ) -> int:
        _require(p == 0 or not training)
        return self.places[id(input)]

    def _log_softmax(self, result: Tensor, input: Tensor, dim: int | None, **others: Any) -> int:
        _require(dim in (1, -1, None) and input.dim() == 2)
        self.last = result
        return self.places[id(input)]
