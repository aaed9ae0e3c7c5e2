"""Models under which ordinary cross-entropy gives each record exactly the gradient we choose.

They are made of `nn.Linear` layers alone, which every private training library supports.
"""

import contextlib

import numpy as np
import torch
from torch import Tensor, nn

watched: list[tuple[int, np.ndarray]] = []
"""Each batch that a watching `Gates` saw: its size and its canaries' cells."""


def _two_classes(value: Tensor) -> Tensor:
    return torch.stack([value, torch.zeros_like(value)], dim=-1)


class Gates(nn.Module):
    """A record holds an input u and a gate v for each layer, and has the label 0.

    Its gradient is -v u^T for that layer's weight and -v for its bias, whatever their values: the
    logit is the sum of v . layer(u), shifted to a constant at which the prediction is wrong.
    """

    def __init__(self, layers: int, rows: int, columns: int, bias: bool = False) -> None:
        super().__init__()
        self.probe = nn.ModuleList(nn.Linear(columns, rows, bias=bias) for _ in range(layers))
        self.rows, self.columns, self.watching = rows, columns, False
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    @property
    def features(self) -> int:
        return len(self.probe) * (self.rows + self.columns)

    def forward(self, x: Tensor) -> Tensor:
        if self.watching:
            with contextlib.suppress(Exception):  # Watching only informs warnings.
                self._watch(x)
        pieces = x.split([self.columns, self.rows] * len(self.probe), dim=-1)
        parts = zip(self.probe, pieces[::2], pieces[1::2], strict=True)
        value = torch.stack([(layer(u) * v).sum(-1) for layer, u, v in parts]).sum(0)
        return _two_classes(value - value.detach() - 200)

    def _watch(self, x: Tensor) -> None:
        transforms = torch._C._functorch
        while transforms.is_functorch_wrapped_tensor(x):  # Under `vmap`, look at the whole batch.
            x = transforms.get_unwrapped(x)
        with torch._C._DisableFuncTorch():
            batch = x.detach().cpu().numpy().reshape(-1, self.features)
        used = batch[batch.any(axis=1)]
        rows, columns = used[:, self.columns :].argmax(1), used[:, : self.columns].argmax(1)
        watched.append((len(batch), rows * self.columns + columns))


class Slope(nn.Module):
    """The loss of a record x with the label 0 is a large constant minus x . w; with 1 it is 0."""

    features = 16

    def __init__(self) -> None:
        super().__init__()
        self.probe = nn.Linear(self.features, 1, bias=False)
        nn.init.zeros_(self.probe.weight)

    def forward(self, x: Tensor) -> Tensor:
        return _two_classes(self.probe(x)[..., 0] - 1e8)


def normalising() -> nn.Module:
    """A layer with running statistics and no parameters, which Opacus accepts."""
    return nn.Sequential(nn.BatchNorm1d(Slope.features, affine=False), Slope())
