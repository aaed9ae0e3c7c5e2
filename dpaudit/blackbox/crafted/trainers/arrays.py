"""The trainer of code on NumPy arrays, in which each record is its own gradient."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpaudit.blackbox.crafted.probes.base import ProbeCall, TrainedWeights, Training
from dpaudit.blackbox.crafted.trainers import loading
from dpaudit.blackbox.seeding import seed_everything
from dpaudit.core import plugins
from dpaudit.core.errors import UserCodeError
from dpaudit.execution.resume import Arrays


def server(target: str | Callable[..., Any], seed: int) -> Callable[[ProbeCall], Arrays]:
    """Load the user's function, and return what runs a probe through it."""
    function = loading.function(target, "train(parameters, records)")
    return functools.partial(ProbeCall.run, trainer=ArraysTrainer(function), seed=seed)


def problem(training: Training) -> tuple[Arrays, Arrays]:
    """The starting parameters, and the records [N, *a parameter's shape]."""
    (canaries,), records = np.nonzero(training.labels == 0), {}
    for name, pushes in training.model.pushes(training.inputs[canaries]).items():
        gradients = records[name] = np.zeros((len(training.labels), *pushes.shape[1:]), np.float32)
        for row, push in zip(canaries, pushes, strict=True):
            np.negative(push, out=gradients[row])
    start = {name: np.full(x.shape[1:], training.start, np.float32) for name, x in records.items()}
    return start, records


def weights(
    returned: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], who: str
) -> TrainedWeights:
    """The trained parameters, which must have these `shapes`. `who` is blamed if they do not."""
    found = {}
    for name, values in returned.items():
        try:
            found[name] = np.array(values, np.float64)
        except (TypeError, ValueError, RuntimeError) as error:
            raise UserCodeError(
                f"{who} gave {name!r}, which is no array of numbers ({error})."
            ) from None
    for name, shape in shapes.items():
        if name not in found:
            raise UserCodeError(f"{who} gave no parameter {name!r}. It gave {list(found)}.")
        if found[name].shape != shape:
            raise UserCodeError(f"{who} gave {name!r} the shape {found[name].shape}, not {shape}.")
    ours = [found.pop(name) for name in shapes]
    return TrainedWeights(ours, np.concatenate([np.zeros(0), *(x.ravel() for x in found.values())]))


@dataclass(frozen=True)
class ArraysTrainer:
    function: Callable[..., Any]

    def train(self, training: Training, rng: np.random.Generator) -> TrainedWeights:
        parameters, records = problem(training)
        shapes = {name: values.shape for name, values in parameters.items()}
        seed_everything(rng)
        with plugins.user_code(f"The training function, on the probe {training.probe!r},"):
            returned = self.function(parameters, records)
        if not isinstance(returned, Mapping):
            raise UserCodeError(
                f"The training function returned {type(returned).__name__}, not a dict of the "
                "trained parameters."
            )
        return weights(returned, shapes, "The training function")
