"""The probes' architectures as torch modules.

They are made of `nn.Linear` layers alone, which every private training library supports.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpaudit.blackbox.crafted.probes.architectures import Architecture, Gates, Pushed, Slope

inputs: list[float] = []
"""The largest feature in a `SlopeModule`'s first batch. It is global, as code may train a copy."""
called: set[bool] = set()
"""Empty until a `GatesModule` has been called."""
starts: list[np.ndarray] = []
"""A gauge's weights in the first forward pass, if there was one."""


def build(architecture: Architecture) -> nn.Module:
    """The module, with every parameter at zero."""
    module = _MODULES[type(architecture)](architecture)
    if isinstance(architecture, Slope) and architecture.normalised:
        # Running statistics and no parameters, which Opacus accepts.
        module = nn.Sequential(nn.BatchNorm1d(Slope.features, affine=False), module)
    for parameter in module.parameters():
        nn.init.zeros_(parameter)
    return module


def _observed(x: Tensor) -> np.ndarray:
    """A copy of the tensor's values. Under `vmap` they are those of the whole batch."""
    transforms = torch._C._functorch
    while transforms.is_functorch_wrapped_tensor(x):
        x = transforms.get_unwrapped(x)
    with torch._C._DisableFuncTorch():
        return x.detach().cpu().double().numpy().copy()


def _two_classes(value: Tensor) -> Tensor:
    return torch.stack([value, torch.zeros_like(value)], dim=-1)


def _wrong_class(value: Tensor) -> Tensor:
    """Constant logits that predict class 1, whose gradient for class 0 is minus that of `value`."""
    return _two_classes(value - value.detach() - 200)


def _note_start(pushed: list[Tensor]) -> None:
    if not starts:
        with contextlib.suppress(Exception):  # The start is then taken to be zero.
            starts.append(np.concatenate([_observed(x).reshape(x.numel()) for x in pushed]))


class GatesModule(nn.Module):
    """The value is the sum of v . layer(u)."""

    def __init__(self, gates: Gates) -> None:
        super().__init__()
        self.gates = gates
        self.probe = nn.ModuleList(
            nn.Linear(gates.columns, gates.rows, bias=gates.bias) for _ in range(gates.layers)
        )

    def forward(self, x: Tensor) -> Tensor:
        called.add(True)
        pieces = x.split([self.gates.columns, self.gates.rows] * len(self.probe), dim=-1)
        parts = zip(self.probe, pieces[::2], pieces[1::2], strict=True)
        return _wrong_class(torch.stack([(layer(u) * v).sum(-1) for layer, u, v in parts]).sum(0))


class PushedModule(nn.Module):
    def __init__(self, pushed: Pushed) -> None:
        super().__init__()
        self.push, self.mark = (torch.from_numpy(v).float() for v in (pushed.push, pushed.mark))
        self.probe: Any = nn.ModuleList(nn.Linear(len(row), 1, bias=False) for row in pushed.push)

    def forward(self, x: Tensor) -> Tensor:
        """Only a marked record has the signs as its input."""
        _note_start([layer.weight for layer in self.probe])
        marked = (x * self.mark.to(x) > 0).all(-1, keepdim=True)
        parts = zip(self.probe, self.push.to(x), strict=True)
        return _wrong_class(
            torch.stack([layer(marked * push)[..., 0] for layer, push in parts]).sum(0)
        )


class SlopeModule(nn.Module):
    def __init__(self, slope: Slope) -> None:
        super().__init__()
        self.gain, self.probe = slope.gain, nn.Linear(Slope.features, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        with contextlib.suppress(Exception):  # The inputs are then taken to be as they were given.
            if not any(inputs):
                inputs[:] = [np.abs(_observed(x)).max(initial=0)]
        value = self.probe(self.gain * x)[..., 0]
        return _two_classes(value - min(1e8, torch.finfo(value.dtype).max / 4))


_MODULES: dict[type, Callable[[Any], nn.Module]] = {
    Gates: GatesModule,
    Pushed: PushedModule,
    Slope: SlopeModule,
}
