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
        first = nn.Unflatten(-1, (width // 2, 2)), nn.Linear(2, 4), nn.LeakyReLU(0.3)
        model = nn.Sequential(*first, nn.Flatten(-2), nn.Linear(2 * width, 2))
    labels = (torch.arange(count) % 5 == 1).long()  # Unequal classes show a sampler that balances.
    dataset = TensorDataset(*_marked(torch.from_numpy(features), labels))
    return dict(function(model, dataset).state_dict())
