"""The probes' architectures as torch modules.

They are made of `nn.Linear` layers alone, which every private training library supports.
"""

import contextlib

import numpy as np
import torch
from torch import Tensor, nn

from dpaudit.checks.probes.architectures import Architecture, Gates, Pushed, Slope
from dpaudit.checks.probes.base import SeenBatch

watched: list[SeenBatch] = []
"""The batches that a watched module saw. It is global, as the code may train a copy."""
starts: list[np.ndarray] = []
"""The weights that a `PushedModule` had in its first forward pass, if there was one."""


def build(architecture: Architecture) -> nn.Module:
    """The module, with every parameter at zero."""
    module: nn.Module
    if isinstance(architecture, Gates):
        module = GatesModule(architecture)
    elif isinstance(architecture, Pushed):
        module = PushedModule(architecture)
    elif architecture.normalised:  # Running statistics and no parameters, which Opacus accepts.
        module = nn.Sequential(nn.BatchNorm1d(Slope.features, affine=False), SlopeModule())
    else:
        module = SlopeModule()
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


class GatesModule(nn.Module):
    """The logit is the sum of v . layer(u), shifted to a constant that predicts the wrong class."""

    def __init__(self, gates: Gates) -> None:
        super().__init__()
        self.gates = gates
        self.probe = nn.ModuleList(
            nn.Linear(gates.columns, gates.rows, bias=gates.bias) for _ in range(gates.layers)
        )

    def forward(self, x: Tensor) -> Tensor:
        if self.gates.watched:
            with contextlib.suppress(Exception):  # Code that hides its batches is just not watched.
                batch = _observed(x).reshape(-1, self.gates.features)
                state = float(_observed(next(self.parameters())).sum())
                watched.append(SeenBatch(len(batch), self.gates.cells(batch), state))
        pieces = x.split([self.gates.columns, self.gates.rows] * len(self.probe), dim=-1)
        parts = zip(self.probe, pieces[::2], pieces[1::2], strict=True)
        value = torch.stack([(layer(u) * v).sum(-1) for layer, u, v in parts]).sum(0)
        return _two_classes(value - value.detach() - 200)


class PushedModule(nn.Module):
    def __init__(self, pushed: Pushed) -> None:
        super().__init__()
        self.probe = nn.Linear(len(pushed.push), 1, bias=False)
        self.push, self.mark = (torch.from_numpy(v).float() for v in (pushed.push, pushed.mark))

    def forward(self, x: Tensor) -> Tensor:
        if not starts:
            with contextlib.suppress(Exception):  # The start is then taken to be zero.
                starts.append(_observed(self.probe.weight).reshape(1, len(self.push)))
        marked = (x * self.mark.to(x) > 0).all(-1)
        value = self.probe(self.push.to(x).expand(*x.shape[:-1], -1))[..., 0] * marked
        return _two_classes(value - value.detach() - 200)


class SlopeModule(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.probe = nn.Linear(Slope.features, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return _two_classes(self.probe(x)[..., 0] - 1e8)
