"""A task made ready to train: its records under a stacked model, and the common start."""

from __future__ import annotations

import copy
import functools
import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dpaudit.core import memory, plugins, randomness
from dpaudit.core.errors import AuditError, suggestion
from dpaudit.core.training import Block, Canary, Clipping, InsertionSchedule, Records
from dpaudit.engine.dispatch import stack, unchecked
from dpaudit.engine.layout import Layout
from dpaudit.engine.network import NetworkRecords
from dpaudit.engine.reference import Reference
from dpaudit.engine.seeding import seeded
from dpaudit.execution import devices
from dpaudit.tasks import models, transformer
from dpaudit.tasks.data import Examples, Split
from dpaudit.tasks.settings import FROM_PYTHON, Supplied, TaskSettings

_NAMES = (*models.BUILT_IN, "transformer")
_ACCURACY_RECORDS = 1000
_COPIES = 12  # Tensors of the parameters' size that one run keeps alive.


@dataclass(frozen=True)
class Problem:
    """A task's records, model and starting parameters, as mechanisms and adversaries use them."""

    shared: Records
    start: Tensor
    """[P]: the parameters that every run starts from."""
    layout: Layout
    width: int
    """About how many numbers one record's forward pass makes."""
    test: NetworkRecords | None = None
    """The records on which accuracy is measured."""
    held_out: bool = False
    classes: int | None = None
    warnings: list[str] = field(default_factory=list)
    public: Records | None = None
    plain: Reference | None = None
    """The model itself, for an adversary that differentiates through it."""
    labels: np.ndarray | None = None
    """The shared records' classes."""

    def block(
        self,
        canary: Canary,
        weights: np.ndarray,
        schedule: InsertionSchedule,
        stops: Sequence[int],
        seed: int,
        private: np.random.Generator,
    ) -> Block:
        """A block of runs on these records, with the public batches of the audit with `seed`."""
        return Block(
            start=self.start,
            shared=self.shared,
            canary=canary,
            weights=weights,
            schedule=schedule,
            stops=stops,
            public=randomness.public_batches(seed),
            private=private,
            public_records=self.public,
            labels=self.labels,
            tensors=self.layout.sizes,
        )


def build(
    settings: TaskSettings, supplied: Supplied, split: Split, seed: int, is_trial: bool = False
) -> Problem:
    """The problem of a real data set: its model made, checked and stacked.

    A trial is only timed, so a built-in model is then spared the check against autograd.
    """
    train, held_out, public = split
    classes = None
    if train.targets.ndim == 1 and train.targets.dtype.kind == "i":
        classes = 1 + max(int(part.targets.max(initial=1)) for part in split)
    if supplied.loss is None and (train.targets.dtype.kind != "i" or train.targets.min() < 0):
        raise AuditError(
            "task.data: targets must be class indices from 0, unless you pass `loss=`."
        )
    start_seed = randomness.audit_seed(seed, randomness.Stream.START)
    with seeded(start_seed):
        module = _module(settings, supplied.model, split, classes)
        if settings.precision:
            module.to(getattr(torch, settings.precision))
        dtype = next(module.parameters(), torch.empty(0)).dtype
        embeds = train.inputs.dtype.kind == "i" and _needs_integers(module, train, dtype)
        inputs, targets = _tensors(train, dtype, embeds)
        with plugins.user_code("task.model: running the model on the data"):
            width = _width(module, inputs[:1], classes if supplied.loss is None else None)
            loss = devices.on_cpu(supplied.loss)
            penalty = settings.regularization
            is_plain = settings.model in models.BUILT_IN and loss is None and not penalty
            quick = unchecked(module, inputs[:8]) if is_trial and is_plain else None
            network, slow = (
                (quick, []) if quick else stack(module, inputs[:8], targets[:8], loss, penalty)
            )
            start = network.layout.flatten(module)
            network.add_gradients(start[None], inputs[:2], targets[:2], Clipping(), 0 * start[None])
    if not start.isfinite().all():
        raise AuditError("task.model: the model starts with a parameter that is NaN or infinite.")
    test = _tensors(held_out if len(held_out) else train, dtype, embeds)
    spread = slice(0, None, math.ceil(len(test[0]) / _ACCURACY_RECORDS))
    return Problem(
        NetworkRecords(network, inputs, targets),
        start,
        network.layout,
        width,
        NetworkRecords(network, test[0][spread].clone(), test[1][spread].clone()),
        len(held_out) > 0,
        classes,
        [*train.notes, *slow],
        NetworkRecords(network, *_tensors(public, dtype, embeds)) if len(public) else None,
        Reference(module, loss or F.cross_entropy),
        train.targets if classes else None,
    )


def _needs_integers(module: nn.Module, examples: Examples, dtype: torch.dtype) -> bool:
    if any(isinstance(layer, nn.Embedding) for layer in module.modules()):
        return True
    try:
        module.eval()(torch.tensor(examples.inputs[:1], dtype=dtype))
    except Exception:  # If integers fail too, that error is the one reported.
        return True
    return False


def _tensors(examples: Examples, dtype: torch.dtype, embeds: bool) -> tuple[Tensor, Tensor]:
    """The inputs and targets as tensors. Integer inputs stay so only if the model `embeds` them."""
    inputs = torch.from_numpy(examples.inputs)
    targets = torch.from_numpy(examples.targets)
    if inputs.is_floating_point() or not embeds:
        inputs = inputs.to(dtype)
    return inputs, targets.to(dtype) if targets.is_floating_point() else targets


def _module(settings: TaskSettings, made: Any, split: Split, classes: int | None) -> nn.Module:
    name, shape = settings.model, split.private.inputs.shape[1:]
    if made is None and name in _NAMES:
        if name == "transformer":
            parts = [one.inputs for one in split], [one.targets for one in split]
            make = functools.partial(transformer.of, *parts, settings.hidden)
        elif classes is None:
            raise AuditError(f"task.model: {name!r} is a classifier, and needs class indices.")
        else:
            make = functools.partial(models.BUILT_IN[name], shape, classes, settings.hidden)
        with torch.device("meta"):
            size = Layout.of(make()).size
        memory.require(4 * _COPIES * size, "task.hidden", f"a model of {size:,} parameters")
        return make()
    if made is None:
        if name == FROM_PYTHON:
            raise AuditError(
                "task.model: this audit's model came from Python. Pass `model=` again."
            )
        if not plugins.is_plugin(name):
            hint = suggestion(name, _NAMES)
            raise AuditError(f"task.model: {name!r} is no built-in name or file.py:factory. {hint}")
        made = plugins.load(name, "task.model")
    if not isinstance(made, nn.Module):
        with plugins.user_code("task.model: the factory"):
            parameters = inspect.signature(made).parameters.values()
            needed = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
            made = made(*(math.prod(shape), classes)[: len(needed)])
    if not isinstance(made, nn.Module):
        raise AuditError(f"task.model: the factory returned {type(made).__name__}, not a module.")
    if any(map(nn.parameter.is_lazy, made.parameters())):
        raise AuditError("task.model: it has a lazy layer. Call the model once on an input first.")
    memory.require(4 * _COPIES * Layout.of(made).size, "task.model", "training this model")
    with plugins.user_code("task.model: copying the model"):
        return devices.on_cpu(copy.deepcopy(made).cpu())


def _width(module: nn.Module, example: Tensor, classes: int | None) -> int:
    sizes: list[int] = []

    def note(layer: nn.Module, inputs: object, output: object) -> None:
        sizes.append(output.numel() if isinstance(output, Tensor) else 0)

    weighted = [layer for layer in module.modules() if list(layer.parameters(recurse=False))]
    hooks = [layer.register_forward_hook(note) for layer in weighted]
    with torch.no_grad():
        output = module.eval()(example.clone())
    for hook in hooks:
        hook.remove()
    if classes is not None and (output.dim() != 2 or output.shape[1] < classes):
        raise AuditError(
            f"task.model: the data have {classes} classes, but the model's output for one record "
            f"has the shape {tuple(output.shape[1:])}."
        )
    return max(sum(sizes), 1)
