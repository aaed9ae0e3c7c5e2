"""One call of the user's function on one probe. This runs inside the sandbox."""

import functools
import inspect
import math
import random
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from dpaudit.checks import models, probes
from dpaudit.checks.calls import Call
from dpaudit.core import plugins, randomness
from dpaudit.core.errors import AuditError

Arrays = dict[str, Any]


@dataclass(frozen=True)
class Trained:
    ours: list[np.ndarray]
    """The probe's parameters, in their order."""
    added: np.ndarray
    """Every other number in the returned model, in one vector."""


@dataclass(frozen=True)
class Trial:
    function: Callable[..., Any]
    call: Call
    rng: np.random.Generator

    def train(self, model: nn.Module, canaries: np.ndarray) -> Trained:
        """Train on `canaries` [count, features] among all-zero records."""
        records = self.call.records
        inputs, labels = (
            torch.zeros(records, canaries.shape[1]),
            torch.ones(records, dtype=torch.int64),
        )
        order = np.arange(records) if self.call.probe == "pilot" else self.rng.permutation(records)
        places = order[: len(canaries)]
        inputs[places], labels[places] = torch.from_numpy(canaries[:records]).float(), 0
        names = [name for name, _ in model.named_parameters()]
        seed_everything(self.rng)
        with plugins.user_code(f"The training function, on the probe {self.call.probe!r},"):
            returned = self.function(model, TensorDataset(inputs, labels))
        if not isinstance(returned, nn.Module):
            raise AuditError(
                f"The training function returned {type(returned).__name__}, not the trained model."
            )
        state = {
            name: tensor.detach().cpu().double().numpy()
            for name, tensor in (*returned.named_parameters(), *returned.named_buffers())
        }
        ours = []
        for name in names:  # Wrappers put their own names in front of ours.
            found = [key for key in state if key == name or key.endswith(f".{name}")]
            if not found:
                raise AuditError(
                    f"The returned model has no parameter {name!r}. The function must train and "
                    "return the model that it is given, or a copy or wrapper of it."
                )
            ours.append(state.pop(found[0]))
        return Trained(ours, np.concatenate([np.zeros(0), *(v.ravel() for v in state.values())]))

    def coins(self, most: int = probes.MOST_CANARIES) -> np.ndarray:
        return self.rng.random(max(6, min(most, probes.fair_slots(self.call.records)))) < 0.5

    def coin(self) -> np.ndarray:
        """The first two runs are one of each world, so that neither world is ever empty."""
        return np.array([self.rng.random() < 0.5 if self.call.index > 1 else self.call.index == 0])


def seed_everything(rng: np.random.Generator) -> None:
    torch.manual_seed(int(rng.integers(2**63)))
    np.random.seed(rng.integers(2**32, size=4))  # noqa: NPY002 (The user's code may draw from it.)
    random.seed(int(rng.integers(2**63)))


def _records(model: models.Gates, layer: Any, row: Any, column: Any, size: Any) -> np.ndarray:
    """A record for each entry of `row`, whose gradient is -size at that weight."""
    x = np.zeros((len(row), len(model.probe), model.columns + model.rows))
    index = np.arange(len(row))
    x[index, layer, column], x[index, layer, model.columns + row] = 1.0, size
    return x.reshape(len(row), -1)


def _every_cell(slots: int, layers: int) -> tuple[models.Gates, np.ndarray, np.ndarray]:
    side = math.isqrt(slots - 1) + 1
    return models.Gates(layers, side, side), *np.divmod(np.arange(slots), side)


def _noise(trial: Trial) -> Arrays:
    member = trial.coins()
    model, row, column = _every_cell(len(member), 1)
    x = _records(model, 0, row, column, np.resize(probes.SIZES, len(member)))
    return {"member": member, "scores": [trial.train(model, x[member]).ours[0][row, column]]}


def _spread(trial: Trial) -> Arrays:
    member = trial.coins()
    model, row, column = _every_cell(len(member), 4)
    x = np.sum([_records(model, layer, row, column, probes.SIZES[1]) for layer in range(4)], axis=0)
    weights = np.sum(trial.train(model, x[member]).ours, axis=0)
    return {"member": member, "scores": [weights[row, column]]}


def _tensors(trial: Trial) -> Arrays:
    """Each canary has a 2 x 2 square to itself, in all three tensors."""
    member, model = trial.coins(576), models.Gates(3, 48, 48)
    layer = np.arange(len(member)) % 3
    row, column = 2 * np.array(np.divmod(np.arange(len(member)), 24))
    w = np.array(
        trial.train(model, _records(model, layer, row, column, probes.SIZES[1])[member]).ours
    )
    others = [
        0,
        w[(layer + 1) % 3, row, column],
        w[layer, row, column + 1],
        w[layer, row + 1, column],
    ]
    return {"member": member, "scores": [w[layer, row, column] - other for other in others]}


def _biases(trial: Trial) -> Arrays:
    member, model = trial.coins(512), models.Gates(2, 256, 1, bias=True)
    row, layer = np.divmod(np.arange(len(member)), 2)
    x = _records(model, layer, row, 0, probes.SIZES[1])
    x[x == 1] = 0  # With no input, only the bias has a gradient.
    biases = np.array(trial.train(model, x[member]).ours[1::2])
    return {"member": member, "scores": [biases[layer, row]]}


def _opposed(trial: Trial) -> Arrays:
    member, model, records = trial.coin(), models.Gates(1, 2, 2), trial.call.records
    sizes = np.append(np.full(records - 1, -probes.SIZES[0]), 1e9 * member)
    x = _records(model, 0, np.zeros(records, int), 0, sizes)
    return {"member": member, "scores": [trial.train(model, x).ours[0][0, :1]]}


def _slope(trial: Trial) -> Arrays:
    member, x = trial.coin(), np.zeros((trial.call.copies, models.Slope.features))
    x[:, 0] = 1e6
    return {
        "member": member,
        "scores": [trial.train(models.Slope(), x[: len(x) * member[0]]).ours[0][0, :1]],
    }


def _buffers(trial: Trial) -> Arrays:
    """The score is the size of what was added, which one huge record raises in any statistic."""
    member, x = trial.coin(), np.full((1, models.Slope.features), 1e6)
    added = trial.train(models.Slope(), x[member]).added
    return {"member": member, "scores": [[np.nan_to_num(np.abs(added), nan=np.inf).sum()]]}


def _pilot(trial: Trial) -> Arrays:
    """The same data in every call: canaries in half the cells, and only noise in the others."""
    count = min(trial.call.records, 1024)
    model, row, column = _every_cell(2 * 1024, 1)
    model.watching = True
    models.watched.clear()
    trained = trial.train(model, _records(model, 0, row[:count], column[:count], probes.SIZES[0]))
    cells = np.concatenate([np.zeros(0, int), *(cells for _, cells in models.watched)])
    return {
        "noise": trained.ours[0].ravel()[1024:],
        "added": trained.added.size,
        "batches": np.array([size for size, _ in models.watched], int),
        "uses": np.bincount(cells, minlength=count)[:count],
    }


def _blank(trial: Trial) -> Arrays:
    """No canary at all, for any kind of training."""
    trained = trial.train(models.Slope(), np.zeros((0, models.Slope.features)))
    return {"noise": trained.ours[0].ravel(), "added": trained.added.size}


def _infinite(trial: Trial) -> Arrays:
    x = np.ones((min(trial.call.records, 100), models.Slope.features))
    x[:, 0] = np.inf  # In many records, so that some batch is sure to have one.
    return {"finite": np.isfinite(trial.train(models.Slope(), x).ours[0]).all()}


def _normalising(trial: Trial) -> Arrays:
    added = trial.train(
        models.normalising(), np.full((trial.call.records, models.Slope.features), 7.0)
    ).added
    return {"recorded": added.size > 0 and added[0] > 0.5}


_PROBES: dict[str, Callable[[Trial], Arrays]] = {
    "noise": _noise,
    "spread": _spread,
    "tensors": _tensors,
    "biases": _biases,
    "opposed": _opposed,
    "slope": _slope,
    "buffers": _buffers,
    "pilot": _pilot,
    "blank": _blank,
    "infinite": _infinite,
    "normalising": _normalising,
}


def server(target: str | Callable[..., Any], seed: int) -> Callable[[Call], Arrays]:
    function = plugins.load(target, "check") if isinstance(target, str) else target
    try:
        inspect.signature(function).bind(None, None)
    except TypeError:
        raise AuditError(f"check: {target} must be callable as train(model, dataset).") from None
    return functools.partial(_serve, function, seed)


def _serve(function: Callable[..., Any], seed: int, call: Call) -> Arrays:
    key = zlib.crc32(call.probe.encode()), call.index
    rng, began = randomness.generator(np.random.SeedSequence(seed, spawn_key=key)), time.monotonic()
    with np.errstate(invalid="ignore"):
        arrays = _PROBES[call.probe](Trial(function, call, rng))
    return {name: np.asarray(value) for name, value in arrays.items()} | {
        "seconds": time.monotonic() - began
    }
