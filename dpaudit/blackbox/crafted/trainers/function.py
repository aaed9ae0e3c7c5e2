"""The trainer of a function `train(model, dataset) -> model` on torch modules."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from dpaudit.blackbox.crafted.probes.base import ProbeCall, TrainedWeights, Training
from dpaudit.blackbox.crafted.trainers import loading, models
from dpaudit.blackbox.seeding import seed_everything
from dpaudit.core import plugins
from dpaudit.core.errors import AuditError, UserCodeError
from dpaudit.execution.resume import Arrays


def server(target: str | Callable[..., Any], seed: int) -> Callable[[ProbeCall], Arrays]:
    """Load the user's function, and return what runs a probe through it."""
    function = loading.function(target, "train(model, dataset)")
    return functools.partial(ProbeCall.run, trainer=FunctionTrainer(function), seed=seed)


@dataclass(frozen=True)
class FunctionTrainer:
    function: Callable[..., Any]

    def train(self, training: Training, rng: np.random.Generator) -> TrainedWeights:
        model = models.build(training.model)
        names = [name for name, _ in model.named_parameters()]
        dataset = TensorDataset(
            torch.from_numpy(training.inputs), torch.from_numpy(training.labels)
        )
        seed_everything(rng)
        models.inputs.clear()
        models.starts.clear()
        models.called.clear()
        try:
            with plugins.user_code(f"The training function, on the probe {training.probe!r},"):
                returned = self.function(model, dataset)
        except UserCodeError as error:
            if models.called or training.probe != "pilot":
                raise
            hint = f"It had not called the model that it was given. {loading.OWN_MODEL}"
            raise UserCodeError(f"{error}\n{hint}") from None
        if not isinstance(returned, nn.Module):
            raise AuditError(
                f"The training function returned {type(returned).__name__}, not the trained model."
            )
        state = {
            name: tensor.detach().cpu().double().numpy()
            for name, tensor in (*returned.named_parameters(), *returned.named_buffers())
        }
        ours = [state.pop(_key(name, state)) for name in names]
        added = np.concatenate([np.zeros(0), *(values.ravel() for values in state.values())])
        return TrainedWeights(
            ours, added, max(models.inputs, default=0), next(iter(models.starts), None)
        )


def _key(name: str, state: Arrays) -> str:
    """The key of our parameter `name`, before which wrappers put their own names."""
    for key in state:
        if key == name or key.endswith(f".{name}"):
            return key
    raise AuditError(
        f"The returned model has no parameter {name!r}. The function must train and return the "
        f"model that it is given, or a copy or wrapper of it. {loading.OWN_MODEL}"
    )
