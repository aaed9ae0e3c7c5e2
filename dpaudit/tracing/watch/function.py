"""What a checked function trains in its paired runs: a small model, on marked random records."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from dpaudit.core import marking, plugins
from dpaudit.tracing.ledger import RETURNED


class _OnSequences(nn.Module):
    """Each feature is a position. With small ones, the first bias has a gradient of a few units."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(1, 8), nn.Linear(8, 2)
        nn.init.zeros_(self.first.bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.second(10 * nn.functional.leaky_relu(self.first(x[..., None]), 0.7).mean(-2))


def train(job: str) -> None:
    code, form, records = pickle.loads(Path(job).read_bytes())
    function = plugins.load(code, "check") if isinstance(code, str) else code
    weights = (
        _on_arrays(function, records) if form == "arrays" else _on_torch(function, form, **records)
    )
    torch.save(weights, RETURNED)


def _marked(*data: Any) -> tuple[Any, ...]:
    assert marking.marker is not None
    return marking.marker(data, None)


def _on_arrays(function: Callable[..., Any], records: dict[str, np.ndarray]) -> dict[str, Any]:
    start = {name: np.zeros_like(values[0]) for name, values in records.items()}
    trained = function(start, *_marked(records))
    return {name: torch.tensor(np.asanyarray(values)) for name, values in trained.items()}


def _on_torch(function: Callable[..., Any], form: str, features: np.ndarray) -> dict[str, Any]:
    count, width = features.shape
    model: nn.Module = nn.Linear(width, 2, bias=False)
    if form == "dp-sgd":
        model = nn.Sequential(nn.Linear(width, 8), nn.LeakyReLU(0.3), nn.Linear(8, 2))
    elif form == "sequences":
        model = _OnSequences()
    labels = (torch.arange(count) % 5 == 1).long()  # Unequal classes show a sampler that balances.
    dataset = TensorDataset(*_marked(torch.from_numpy(features), labels))
    return dict(function(model, dataset).state_dict())
