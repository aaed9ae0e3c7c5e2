"""One run of the script: installing the instruments, and gathering their log."""

import collections
import multiprocessing
import runpy
import sys
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from opacus import PrivacyEngine
from torch import Tensor, nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from dpaudit.checks.scripts import log
from dpaudit.checks.trainers import loading
from dpaudit.checks.trainers.script import patching
from dpaudit.checks.trainers.script.engines import WatchedEngine
from dpaudit.checks.trainers.script.passes import Forward, Passes
from dpaudit.checks.trainers.script.records import Loaders
from dpaudit.checks.trainers.script.training import Instruments, WatchedTraining
from dpaudit.checks.trainers.script.updates import Unnoised, Updates
from dpaudit.checks.trainers.seeding import seed_everything
from dpaudit.core import plugins, randomness
from dpaudit.core.errors import AuditError, UserCodeError
from dpaudit.execution.resume import Arrays

_ONE_PROCESS = (
    "Only one process is supported: a script that trains under mp.spawn or torchrun cannot be "
    "checked. Run its single-process form, or plant the gauge and use `dpaudit checkpoint`."
)


class _Stop(BaseException):
    """Ends the script at `--stop-after`, past any `except Exception` of its own."""


def run(path: Path, arguments: list[str], seed: int, call: log.ScriptCall) -> Arrays:
    """Run the script as `__main__`. This leaves the process unfit for another run."""
    rng = randomness.generator(randomness.block_seed(seed, call.index))
    seed_everything(rng)
    multiprocessing.set_start_method(None, force=True)
    sys.argv, sys.path[:0] = [str(path), *arguments], [str(path.parent)]
    watch = _Watch(call, rng)
    try:
        with plugins.user_code(f"The script {path.name}"):
            _execute(path)
    except UserCodeError as error:
        if any(name in str(error).splitlines()[-1] for name in ("RANK", "WORLD_SIZE")):
            raise UserCodeError(f"{error}\n{_ONE_PROCESS}") from None
        raise
    if not watch.trainings:
        raise AuditError(
            f"{path.name} never called PrivacyEngine.make_private in its own process, so there is "
            "no claim to read. To check other code, name its function: dpaudit check "
            f"FILE.py:train. {loading.OWN_MODEL}"
        )
    with watch.passes.paused():
        return watch.summary().as_arrays()


def _execute(path: Path) -> None:
    try:
        runpy.run_path(str(path), run_name="__main__")
    except _Stop:
        pass
    except SystemExit as stop:
        if stop.code:
            raise


def _refuse_processes(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    raise AuditError(_ONE_PROCESS)


class _Watch:
    def __init__(self, call: log.ScriptCall, rng: np.random.Generator) -> None:
        self.stop_after, self.stopped = call.stop_after, False
        self.loaders, self.updates = Loaders(), Updates()
        self.passes = Passes(self, self.loaders)
        self.shared = Instruments(self.passes, self.updates, rng, call.noise_multiplier)
        self.engines: dict[int, WatchedEngine] = {}
        self.trainings: list[WatchedTraining] = []
        patching.around(PrivacyEngine, "make_private", self._make_private)
        patching.around(PrivacyEngine, "make_private_with_epsilon", self._with_epsilon)
        patching.around(
            sys.modules["torch.multiprocessing.spawn"], "start_processes", _refuse_processes
        )
        patching.around(torch.multiprocessing, "start_processes", _refuse_processes)
        register_optimizer_step_pre_hook(self._stepping)
        register_optimizer_step_post_hook(self._stepped)

    def _make_private(self, original: Callable[..., Any], engine: Any, **options: Any) -> Any:
        if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
            raise AuditError(_ONE_PROCESS)
        for earlier in self.trainings:  # The same optimizer may be made private a second time.
            base = getattr(options["optimizer"], "original_optimizer", options["optimizer"])
            if earlier.optimizer.original_optimizer is base:
                earlier.gauge.retire()
        made = original(engine, **options)
        model = getattr(made[0], "_module", options["module"])
        training = WatchedTraining(model, made[0], made[1], made[-1], self.shared)
        if id(engine) not in self.engines:
            self.engines[id(engine)] = WatchedEngine(engine)
        self.engines[id(engine)].trainings.append(training)
        self.trainings.append(training)
        self.passes.keeping = True
        return made

    def _with_epsilon(self, original: Callable[..., Any], engine: Any, **options: Any) -> Any:
        made = original(engine, **options)
        watched = self.engines[id(engine)]
        if len(watched.trainings) == 1:  # A later target is for its own steps, as Opacus warns.
            watched.target = log.Published(
                epsilon=options["target_epsilon"], delta=options["target_delta"]
            )
        else:
            watched.target = None
        return made

    def layer_called(self, layer: nn.Module, output: Any) -> Any:
        for training in self.trainings:
            if layer is training.anchor and training.is_hooked and not training.gauge.is_retired:
                self._stop_if_due()
                self.passes.keeping = any(one.wants_replay for one in self.trainings)
                training.intercept()
                if isinstance(output, Tensor) and output.requires_grad:
                    return training.gauge.carried_by(output)
        return None

    def _stop_if_due(self) -> None:
        noised = sum(len(training.steps) for training in self.trainings)
        if self.stop_after and (noised or len(self.updates.found)) >= self.stop_after:
            self.stopped = True
            raise _Stop

    def backward_begins(self, losses: list[Tensor]) -> None:
        self.updates.settle()
        self.updates.computing(
            {p for one in self.trainings for p in (*one.names, one.gauge.weight)}
        )
        for engine in self.engines.values():
            if not any(training.steps for training in engine.trainings):
                engine.first_step_begins()
        for training in self.trainings:
            training.backward_begins(losses)

    def backward_ended(self, forwards: list[Forward]) -> None:
        fresh = [delivery for delivery in [*self.loaders.recent][-1:] if not delivery.used]
        sources = self.updates.computed(forwards, fresh)
        for training in self.trainings:
            training.backward_ended(forwards, sources)

    def _stepping(self, optimizer: Any, *_: object) -> None:
        self.updates.stepping(optimizer)
        for training in self.trainings:
            # The gauge takes noised steps only. Others may be on public data, and are judged apart.
            if optimizer is training.optimizer.original_optimizer and not training.is_noised:
                training.gauge.weight.grad = None

    def _stepped(self, optimizer: Any, *_: object) -> None:
        self.updates.settle()
        for training in self.trainings:
            if optimizer is training.optimizer.original_optimizer and training.is_noised:
                training.gauge.updated()
                self.updates.stepped()

    def summary(self) -> log.RunLog:
        self.updates.settle()
        engines = list(self.engines.values())
        trainings = [
            training.summary(index, self._updates_of(training))
            for index, engine in enumerate(engines)
            for training in engine.trainings
        ]
        if not any(training.steps or training.updates for training in trainings):
            raise AuditError("The script made a private optimizer, but never took a step with it.")
        return log.RunLog(
            trainings=trainings,
            engines=[engine.summary() for engine in engines],
            sharing=_sharing(engines),
            stopped=self.stopped,
        )

    def _updates_of(self, training: WatchedTraining) -> list[log.Update]:
        """The un-noised updates of its model, or of other weights by the passes that it used."""
        by_source: dict[Any, list[Unnoised]] = collections.defaultdict(list)
        for update in self.updates.found:
            if update.source.private or any(p in training.names for p in update.parameters):
                by_source[_origin(update, training)].append(update)
        return [
            log.Update(
                source=source,
                count=len(updates),
                tensor=training.names.get(updates[0].parameters[0], "a tensor outside the module"),
                is_early=self.updates.found.index(updates[0]) < training.updates_before,
                by_own_optimizer=updates[0].optimizer is training.optimizer.original_optimizer,
            )
            for source, updates in by_source.items()
        ]


def _origin(update: Unnoised, training: WatchedTraining) -> Literal["private", "public", "unknown"]:
    source, holds = update.source, training.records.holds
    if source.loose:
        return "unknown"
    if source.private or holds(source.delivery, source.rows):
        return "private"
    if source.delivery is None and any(
        holds(d, []) and len(d.indices) == source.size for d in source.fresh
    ):
        return "unknown"
    return "public"


def _sharing(engines: list[WatchedEngine]) -> list[list[int]]:
    """Each largest set of engines that read some record in common."""
    readers: dict[Hashable, set[int]] = collections.defaultdict(set)
    for index, engine in enumerate(engines if len(engines) > 1 else []):
        for training in engine.trainings:
            for key in training.records.keys():  # noqa: SIM118
                readers[key].add(index)
    groups = {frozenset(group) for group in readers.values()} | {
        frozenset([index]) for index in range(len(engines))
    }
    return sorted(sorted(group) for group in groups if not any(group < other for other in groups))
