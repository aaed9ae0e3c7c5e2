"""The fastest path: a whole step of the network as machine code, for single precision on a CPU."""

import numpy as np
import torch
from torch import Tensor

from dpaudit.core.training import Clipping
from dpaudit.engine.compiled import program, two_point
from dpaudit.engine.compiled.graph import Graph
from dpaudit.engine.network import Network, slopes_of


class Native:
    """A `Network` that compiles `graph` where it can, and otherwise uses the `general` path."""

    path = "compiled"

    def __init__(self, graph: Graph, shape: torch.Size, general: Network) -> None:
        self.graph = graph
        self.shape = shape
        """That of one input."""
        self.general = general
        self.layout = general.layout

    def outputs(self, parameters: Tensor, inputs: Tensor) -> Tensor:
        if not self._suits(parameters, inputs):
            return self.general.outputs(parameters, inputs)
        logits = self._each("logits", parameters, inputs, torch.zeros(len(inputs))).mT
        return logits.log_softmax(2) if self.graph[-1].is_normalised else logits

    def losses(self, parameters: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
        if not self._suits(parameters, inputs, targets):
            return self.general.losses(parameters, inputs, targets)
        return self._each("losses", parameters, inputs, targets)[:, 0]

    def two_point_slopes(
        self,
        parameters: Tensor,
        directions: Tensor,
        smoothing: float,
        inputs: Tensor,
        targets: Tensor,
    ) -> Tensor | None:
        fits = _is_plain(directions) and directions.shape[::2] == parameters.shape
        if not (fits and two_point.suits(self.graph) and self._suits(parameters, inputs, targets)):
            return slopes_of(self.general, parameters, directions, smoothing, inputs, targets)
        step, moves = two_point.compiled(self.graph, self.layout.size), directions.contiguous()
        arrays = _arrays(parameters, inputs, targets)
        return torch.from_numpy(step.slopes(*arrays, moves.numpy(), smoothing))

    def add_gradients(
        self, parameters: Tensor, inputs: Tensor, targets: Tensor, clipping: Clipping, total: Tensor
    ) -> None:
        fits = total.shape == parameters.shape and total.is_contiguous() and _is_plain(total)
        is_known = not clipping.tensors or (
            clipping.tensors == self.layout.sizes and clipping.scale is None
        )
        if not (fits and is_known and self._suits(parameters, inputs, targets)):
            return self.general.add_gradients(parameters, inputs, targets, clipping, total)
        if clipping.scale is not None:  # The factors come from Python, between two passes.
            norms = self._each("norms", parameters, inputs, targets)[:, 0]
            clipping = Clipping(weights=clipping.factors(norms).numpy())
        step = self._program("sum by tensor" if clipping.tensors else "sum")
        arrays = _arrays(parameters, inputs, targets)
        step.add(*arrays, clipping.weights, clipping.norm, total.numpy())

    def _each(self, product: program.ProgramOutput, *tensors: Tensor) -> Tensor:
        return torch.from_numpy(self._program(product).each(*_arrays(*tensors)))

    def _program(self, product: program.ProgramOutput) -> program.Program:
        return program.compiled(self.graph, self.layout.size, product)

    def _suits(self, parameters: Tensor, inputs: Tensor, targets: Tensor | None = None) -> bool:
        """Whether the compiled code can take these. It checks no bounds of its own."""
        return (
            _is_plain(parameters)
            and _is_plain(inputs)
            and parameters.shape[1:] == (self.layout.size,)
            and inputs.shape[1:] == self.shape
            and (targets is None or self._are_classes(targets, len(inputs)))
        )

    def _are_classes(self, targets: Tensor, count: int) -> bool:
        if targets.shape != (count,) or targets.is_floating_point():
            return False
        labels = targets.numpy().astype(np.uint64)  # A negative one becomes huge.
        return not np.count_nonzero(labels >= self.graph[-1].channels)


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and not tensor.requires_grad


def _arrays(*tensors: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    parameters, inputs, targets = (tensor.contiguous().numpy() for tensor in tensors)
    return parameters, inputs, targets
