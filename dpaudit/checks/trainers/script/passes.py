"""The script's forward and backward passes, seen through torch's global hooks."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn.modules import module as modules

from dpaudit.checks.trainers.script import patching
from dpaudit.checks.trainers.script.records import Delivery, Loaders, tensors_in


@dataclass(eq=False)
class Forward:
    """A call of a module that no other module made."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: torch.dtype | None
    delivery: Delivery | None
    """The loader's batch that its input came from, if that can be told."""
    gradients: dict[int, Tensor] = field(default_factory=dict)
    """The loss's first gradient for each of its outputs, if `Passes.keeping` was on."""

    @functools.cached_property
    def inputs(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))


class Listener(Protocol):
    def layer_called(self, layer: nn.Module, output: Any) -> Any:
        """Any module has returned `output`. A result other than None replaces it."""

    def backward_begins(self, losses: list[Tensor]) -> None: ...

    def backward_ended(self, forwards: list[Forward]) -> None:
        """A backward pass has ended, which went through the outputs of `forwards`."""


class Passes:
    def __init__(self, listener: Listener, loaders: Loaders) -> None:
        self.listener, self.loaders = listener, loaders
        self.keeping = False
        """Whether to keep what a replay needs."""
        self.edges: dict[nn.Module, list[GradientEdge]] = {}
        """While keeping, the places in the graph of each module's latest outputs."""
        self._depth, self._paused = 0, False
        self._reached: dict[Forward, None] = {}
        modules.register_module_forward_pre_hook(self._entered)
        modules.register_module_forward_hook(self._returned, with_kwargs=True, always_call=True)
        patching.around(torch.autograd, "backward", self._backward)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Ignore the passes inside, which are ours or Opacus's own."""
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def _entered(self, module: nn.Module, args: Any) -> None:
        self._depth += 1

    def _returned(self, module: nn.Module, args: Any, *rest: Any) -> Any:
        self._depth -= 1
        # Torch leaves the keywords out if the module raised.
        if self._paused or len(rest) < 2 or not torch.is_grad_enabled():
            return None
        if torch._C._are_functorch_transforms_active():
            return None
        kwargs, output = rest
        replaced = self.listener.layer_called(module, output)
        if self._depth == 0 and next(module.parameters(), None) is not None:
            self._follow(module, args, kwargs, output if replaced is None else replaced)
        return replaced

    def _follow(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if not (outputs := [x for x in tensors_in(output) if x.requires_grad]):
            return
        device = outputs[0].device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        delivery = self.loaders.delivery_of(tensors_in((args, kwargs)))
        forward = Forward(module, args, kwargs, autocast, delivery)
        for index, x in enumerate(outputs):
            x.register_hook(functools.partial(self._arrived, forward, index))
        if self.keeping:
            self.edges[module] = [get_gradient_edge(x) for x in outputs if x.dim()]

    def _arrived(self, forward: Forward, index: int, gradient: Tensor | None) -> None:
        self._reached[forward] = None
        if self.keeping and gradient is not None:
            forward.gradients.setdefault(index, gradient.detach().clone())

    def _backward(
        self, original: Callable[..., Any], losses: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._paused:
            return original(losses, *args, **kwargs)
        with self.paused():
            self.listener.backward_begins(tensors_in(losses))
            self._reached.clear()
            self.edges.clear()
            result = original(losses, *args, **kwargs)
            self.listener.backward_ended(list(self._reached))
            self._reached.clear()
        return result
