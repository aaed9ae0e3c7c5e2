"""One run of the script under the watch. It leaves the process unfit for anything else."""

import atexit
import contextlib
import dataclasses
import multiprocessing
import os
import pickle
import random
import runpy
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from dpaudit.core import marking, plugins
from dpaudit.core.errors import AuditError
from dpaudit.execution import isolation
from dpaudit.tracing import merging
from dpaudit.tracing.ledger import Ledger, Progress, RunSpec
from dpaudit.tracing.refusals import TENSORFLOW
from dpaudit.tracing.watch import opacus, rewriting
from dpaudit.tracing.watch.arrays import ArrayWatch
from dpaudit.tracing.watch.batches import Batches
from dpaudit.tracing.watch.branches import Branches
from dpaudit.tracing.watch.collectives import Collectives
from dpaudit.tracing.watch.draws import DrawWatch
from dpaudit.tracing.watch.linear import Linear
from dpaudit.tracing.watch.loaders import Loaders
from dpaudit.tracing.watch.marked import Marked
from dpaudit.tracing.watch.messages import Messages
from dpaudit.tracing.watch.models import Models
from dpaudit.tracing.watch.numpy_draws import NumpyDraws
from dpaudit.tracing.watch.opacus import Accountants
from dpaudit.tracing.watch.operations import Operations
from dpaudit.tracing.watch.outputs import Outputs
from dpaudit.tracing.watch.ranks import HOW_TO_START, ONCE, Ranks
from dpaudit.tracing.watch.releases import Releases
from dpaudit.tracing.watch.scalars import Scalars
from dpaudit.tracing.watch.state import EndScript, WatchState, around, when_imported

_SEED_BYTES = 32
_OTHER_LIBRARIES = (
    "numpy",
    "jax",
    "jax_privacy",
    "keras",
    "flwr",
    "optax",
    "flax",
    "lightning",
    "transformers",
    "peft",
    "accelerate",
)


def main(spec: RunSpec) -> None:
    """Run the spec, and write its ledger beside it."""

    def run() -> Ledger:
        sandbox, inside = isolation.Sandbox(), spec
        if not spec.real:
            sandbox = isolation.enter(spec.file("sandbox"), open_to=spec.scratch)
            for cache in spec.caches:
                sandbox.hide(cache)
            data = spec.data_file and sandbox.writable(spec.data_file)
            inside = dataclasses.replace(spec, script=sandbox.seen(spec.script), data_file=data)
        ledger = Watch(WatchState(inside)).run(sandbox.changed)
        ledger.is_sealed = sandbox.is_sealed
        return ledger

    _keep(run, spec.file("ledger"))


def _keep(run: Callable[[], Ledger], file: Path) -> None:
    try:
        ledger = run()
    except AuditError as error:
        is_rank = any(word in str(error).splitlines()[-1] for word in ("RANK", "WORLD_SIZE"))
        ledger = Ledger(failure=f"{error}\n{HOW_TO_START}" if is_rank else str(error))
    except BaseException:
        ledger = Ledger(failure=f"The watch on the script failed:\n{traceback.format_exc()}")
    file.write_bytes(pickle.dumps(ledger))


class Watch:
    def __init__(self, state: WatchState) -> None:
        self.state, spec = state, state.spec
        self.batches = batches = Batches(state)
        self.releases = Releases(state, batches)
        self.linear = linear = Linear(state, self.releases)
        self.branches, self.draws = Branches(state), DrawWatch(state, batches, linear)
        self.scalars = Scalars(state, linear, self.branches)
        self.models, self.accountants = Models(state, self.releases), Accountants(state.ledger)
        self.outputs, self.ranks = Outputs(state, linear, self.models), Ranks(state, self._live)
        self.messages, arrays = (
            Messages(state, self.ranks, self.draws),
            ArrayWatch(state, self.scalars),
        )
        marked, loaders = Marked(state, arrays), Loaders(state, batches, linear)
        if spec.data_file:
            marked.change_file(spec.data_file)
        marking.marker, marking.planted = marked.mark, 0
        rewriting.install()
        for part in (self.accountants, self.models, self.scalars, self.outputs, loaders, arrays):
            part.watch()
        batches.tables.whole_tables.watch()
        self.branches.watch(self.scalars.followed)
        self.ranks.watch()
        NumpyDraws(state, self.draws, arrays).watch()

        def watch_jax() -> None:
            from dpaudit.tracing.watch.jax.hooks import Jax

            Jax(state, self.draws, arrays, self.models).watch()

        when_imported("jax", watch_jax)
        when_imported("keras", _refuse_tensorflow)

    def run(self, changed: Callable[[], Iterable[Path]]) -> Ledger:
        """`changed` gives the files that the sandbox saw written."""
        state, spec = self.state, self.state.spec
        _prepare(state)
        _seed(state)
        threading.Thread(target=_report_progress, args=(state,), daemon=True).start()
        collectives = Collectives(state, self.messages)
        with Operations(state, self.draws, self.scalars, collectives, self.outputs.recognise):
            if spec.processes:
                with contextlib.suppress(EndScript):
                    self.ranks.launch(lambda: _script(spec), spec.processes)
            else:
                self.kept = _executed(lambda: _script(spec), f"The script {spec.script.name}")
                with contextlib.suppress(EndScript):
                    self.ranks.join()
        state.ledger.has_modules |= any(one.has_modules for one in self.ranks.ledgers)
        ledger = self._finish(changed())
        if self.ranks.ledgers and ledger.steps:
            raise AuditError(ONCE)
        return merging.merged(ledger, self.ranks.ledgers) if self.ranks.ledgers else ledger

    def _live(self, body: Callable[[], Any], is_new: bool) -> None:
        """Go on as one rank."""
        state = self.state

        def run() -> Ledger:
            for part in (self.releases, self.draws):
                part.begin()
            self.messages.watch()
            self.outputs.written.clear()
            _seed(state, with_generators=is_new)
            threading.Thread(target=_report_progress, args=(state,), daemon=True).start()
            self.kept = _executed(body, f"Rank {state.rank} of the script {state.spec.script.name}")
            return self._finish(())

        _keep(run, state.file("ledger"))

    def _finish(self, changed: Iterable[Path]) -> Ledger:
        ledger = self.state.ledger
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        with self.state.busy():
            self.scalars.close()
            self.linear.finish()
            self.outputs.finish(changed)
            self.scalars.finish()
            for part in (self.messages, self.batches, self.branches, self.draws, self.accountants):
                part.finish()
            self.releases.finish(self.draws.states)
        ledger.planted = marking.planted
        ledger.libraries = ("torch", *(opacus.MODULES if ledger.engines else ()))
        ledger.libraries += tuple(name for name in _OTHER_LIBRARIES if name in sys.modules)
        models = (model for model, _ in self.models.called.values())
        ledger.on_accelerator = any(next(one.parameters()).device.type != "cpu" for one in models)
        ledger.peak_bytes = psutil.Process().memory_info().rss
        return ledger


def _refuse_tensorflow() -> None:
    if sys.modules["keras"].backend.backend() == "tensorflow":
        raise AuditError(f"Set KERAS_BACKEND to jax or torch. {TENSORFLOW}")


def _seed(state: WatchState, with_generators: bool = True) -> None:
    """Make this process look new to the script, or give it a paired run's randomness."""
    if state.is_paired:
        own = f"{state.spec.seed} {state.rank}" if state.is_rank else state.spec.seed
        entropy = random.Random(own)

        def random_bytes(count: int) -> bytes:
            if count > _SEED_BYTES and state.has_begun:  # They may be made into noise, unseen.
                state.ledger.loose_noise = state.ledger.loose_noise or state.line() or "a library"
            return entropy.randbytes(count)

        os.urandom = random._urandom = random_bytes  # type: ignore[attr-defined]
        torch.seed = torch.random.seed = lambda: torch.manual_seed(
            entropy.getrandbits(63)
        ).initial_seed()
    random.seed(seed := int.from_bytes(os.urandom(8)) >> 1)
    if with_generators:
        np.random.seed(seed % 2**32)  # noqa: NPY002
        torch.manual_seed(seed)


def _prepare(state: WatchState) -> None:
    spec = state.spec
    if state.is_paired:
        torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
    if spec.threads:
        torch.set_num_threads(spec.threads)

    def refuse_lookups(event: str, _: Any) -> None:
        if event == "socket.getaddrinfo":
            raise OSError("This run is offline.")

    if spec.is_offline:
        sys.addaudithook(refuse_lookups)

    def uncompiled(wrap: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        state.ledger.is_compiled = True
        return wrap(*args, **kwargs)

    torch.compiler.set_stance("force_eager")
    around(torch, "compile", uncompiled)
    multiprocessing.set_start_method(None, force=True)
    sys.argv, sys.path[:0] = [str(spec.script), *spec.arguments], [str(spec.script.parent)]


def _script(spec: RunSpec) -> Any:
    code = rewriting.compiled(spec.script.read_bytes(), path := str(spec.script))
    return runpy._run_module_code(code, None, "__main__", None, "", path)  # type: ignore[attr-defined]


def _executed(body: Callable[[], Any], who: str) -> Any:
    """Run the user's code, and return whatever keeps its variables alive."""
    with plugins.user_code(who):
        try:
            kept = body()
        except EndScript as stop:
            kept = stop
        except SystemExit as stop:
            if stop.code:
                raise
            kept = stop
    atexit._run_exitfuncs()
    return kept


def _report_progress(state: WatchState) -> None:
    """Keep a sign of life where the launcher can read it. A rank ends if its parent does."""
    parent, place = os.getppid(), state.rank + state.is_rank
    file = os.open(state.spec.file("progress"), os.O_WRONLY | os.O_CREAT)
    with contextlib.suppress(OSError):
        while not state.is_rank or os.getppid() == parent:
            line = Progress(len(state.ledger.steps), state.operations, state.is_waiting).packed()
            os.lseek(file, place * len(line), os.SEEK_SET)
            os.write(file, line)
            time.sleep(0.25)
        os._exit(1)
