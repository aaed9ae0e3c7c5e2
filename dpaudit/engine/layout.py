"""Where each of a module's trainable tensors lies in one flat vector."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Layout:
    """The names and shapes of a module's trainable tensors.

    The order is that of `named_parameters()`, without frozen tensors or repeats.
    """

    shapes: dict[str, torch.Size]

    @classmethod
    def of(cls, module: nn.Module) -> "Layout":
        return cls({name: p.shape for name, p in module.named_parameters() if p.requires_grad})

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(shape.numel() for shape in self.shapes.values())

    @property
    def starts(self) -> dict[str, int]:
        """Where each tensor begins in the flat vector."""
        return dict(zip(self.shapes, itertools.accumulate(self.sizes, initial=0), strict=False))

    def flatten(self, module: nn.Module) -> Tensor:
        """[P]: a copy of the module's current parameters."""
        return torch.cat([module.get_parameter(name).detach().flatten() for name in self.shapes])

    def views(self, stacked: Tensor) -> dict[str, Tensor]:
        """Each tensor as a view [R, *shape] of `stacked` [R, P]."""
        pieces = stacked.split(list(self.sizes), dim=1)
        return {
            name: piece.view(len(stacked), *shape)
            for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)
        }

    def describe(self, coordinate: int) -> str:
        """The entry at `coordinate`, such as `0.weight[3, 17]`."""
        for name, shape in self.shapes.items():
            if coordinate < shape.numel():
                index = np.unravel_index(coordinate, shape)
                return f"{name}{[int(i) for i in index]}"
            coordinate -= shape.numel()
        raise IndexError(coordinate)


@contextlib.contextmanager
def substituted(module: nn.Module, values: dict[str, Tensor]) -> Iterator[None]:
    """`module` with `values` in every place that holds the parameter of that name.

    Unlike `functional_call`, this allows a layer with two names, and can last through a backward
    pass that runs part of the module again.
    """
    by_identity = {id(module.get_parameter(name)): value for name, value in values.items()}
    places: list[tuple[Any, str, Any]] = [
        (layer._parameters, key, parameter)
        for layer in module.modules()
        for key, parameter in layer._parameters.items()
        if id(parameter) in by_identity
    ]
    try:
        for table, key, parameter in places:
            table[key] = by_identity[id(parameter)]
        yield
    finally:
        for table, key, parameter in places:
            table[key] = parameter
