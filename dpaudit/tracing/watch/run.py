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
from dpaudit.tracing.ledger import Ledger, Plan
from dpaudit.tracing.watch import branches, opacus, rewriting
from dpaudit.tracing.watch.arrays import Arrays
from dpaudit.tracing.watch.batches import Batches
from dpaudit.tracing.watch.draws import Draws
from dpaudit.tracing.watch.linear import Linear
from dpaudit.tracing.watch.loaders import Loaders
from dpaudit.tracing.watch.marked import Marked
from dpaudit.tracing.watch.models import Models
from dpaudit.tracing.watch.numpy_draws import NumpyDraws
from dpaudit.tracing.watch.opacus import Accountants
from dpaudit.tracing.watch.operations import Operations
from dpaudit.tracing.watch.outputs import Outputs
from dpaudit.tracing.watch.releases import Releases
from dpaudit.tracing.watch.scalars import Scalars
from dpaudit.tracing.watch.state import State, Stop, around, when_imported

_ONE_PROCESS = (
    "Only one process is supported: a script that trains under mp.spawn or torchrun cannot be "
    "checked. Run its single-process form, or plant the gauge and use `dpaudit checkpoint`."
)


def main(plan: Plan) -> None:
    """Run the plan, and write its ledger beside it."""
    ledger = Ledger()
    try:
        sandbox = isolation.Sandbox()
        if not plan.real:
            sandbox = isolation.enter(plan.file("sandbox"), open_to=plan.scratch)
            plan = _inside(plan, sandbox)
        _run(state := State(plan), sandbox.changed)
        ledger = state.ledger
        ledger.is_sealed = sandbox.is_sealed
    except AuditError as error:
        is_rank = any(word in str(error).splitlines()[-1] for word in ("RANK", "WORLD_SIZE"))
        ledger.failure = f"{error}\n{_ONE_PROCESS}" if is_rank else str(error)
    except BaseException:
        ledger.failure = f"The watch on the script failed:\n{traceback.format_exc()}"
    plan.file("ledger").write_bytes(pickle.dumps(ledger))


def _inside(plan: Plan, sandbox: isolation.Sandbox) -> Plan:
    data = plan.data_file and sandbox.writable(plan.data_file)
    return dataclasses.replace(plan, script=sandbox.seen(plan.script), data_file=data)


def _run(state: State, changed: Callable[[], Iterable[Path]]) -> None:
    plan, ledger = state.plan, state.ledger
    batches = Batches(state)
    releases = Releases(state, batches)
    linear = Linear(state, releases)
    tests = branches.Branches(state)
    draws, scalars = Draws(state, batches, linear), Scalars(state, linear, tests)
    models, accountants, arrays = (
        Models(state, releases),
        Accountants(ledger),
        Arrays(state, scalars),
    )
    marked = Marked(state, arrays)
    outputs = Outputs(state, linear, models)
    if plan.data_file:
        marked.change_file(plan.data_file)
    marking.marker = marked.mark
    loaders = Loaders(state, batches, linear)
    rewriting.install()
    for part in (accountants, models, scalars, outputs, loaders, arrays):
        part.watch()
    tests.watch(scalars.followed)
    NumpyDraws(state, draws, arrays).watch()

    def watch_jax() -> None:
        from dpaudit.tracing.watch.jax.hooks import Jax

        Jax(state, draws, arrays, models).watch()

    when_imported("jax", watch_jax)
    _prepare(state)
    threading.Thread(target=_report_progress, args=(state,), daemon=True).start()
    with Operations(state, draws, scalars, outputs.recognise):
        kept = _execute(plan)
        atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    with state.busy():
        scalars.close()
        linear.finish()
        outputs.finish(changed())
        scalars.finish()
        tests.finish()
        draws.finish()
        accountants.finish()
        releases.finish(draws.states)
    del kept
    others = ("numpy", "jax", "jax_privacy", "keras", "flwr")
    ledger.libraries = ("torch", *(opacus.MODULES if ledger.engines else ()))
    ledger.libraries += tuple(name for name in others if name in sys.modules)
    ledger.on_accelerator = any(
        next(model.parameters()).device.type != "cpu" for model, _ in models.called.values()
    )
    ledger.peak_bytes = psutil.Process().memory_info().rss


def _prepare(state: State) -> None:
    """Make this process look new to the script, or give it a paired run's randomness."""
    plan = state.plan
    if state.is_paired:
        entropy = random.Random(plan.seed)
        os.urandom = random._urandom = entropy.randbytes  # type: ignore[attr-defined]
        torch.seed = torch.random.seed = lambda: torch.manual_seed(
            entropy.getrandbits(63)
        ).initial_seed()
        torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
    seed = int.from_bytes(os.urandom(8)) >> 1
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    torch.manual_seed(seed)
    if plan.threads:
        torch.set_num_threads(plan.threads)

    def uncompiled(wrap: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        state.ledger.is_compiled = True
        return wrap(*args, **kwargs)

    def refuse(*_: Any, **__: Any) -> None:
        raise AuditError(_ONE_PROCESS)

    def alone(join: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_one = int(kwargs.get("world_size", os.environ.get("WORLD_SIZE", 1))) <= 1
        return join(*args, **kwargs) if is_one else refuse()

    torch.compiler.set_stance("force_eager")
    around(torch, "compile", uncompiled)
    around(torch.multiprocessing, "start_processes", refuse)
    around(torch.distributed, "init_process_group", alone)
    multiprocessing.set_start_method(None, force=True)
    sys.argv, sys.path[:0] = [str(plan.script), *plan.arguments], [str(plan.script.parent)]


def _execute(plan: Plan) -> Any:
    """Run the script, and return whatever keeps its variables alive."""
    with plugins.user_code(f"The script {plan.script.name}"):
        try:
            code = rewriting.compiled(plan.script.read_bytes(), path := str(plan.script))
            return runpy._run_module_code(code, None, "__main__", None, "", path)  # type: ignore[attr-defined]
        except Stop as stop:
            return stop
        except SystemExit as stop:
            if stop.code:
                raise
            return stop


def _report_progress(state: State) -> None:
    """Keep the number of steps, and a sign of life, where the parent can read them."""
    with contextlib.suppress(OSError), state.plan.file("progress").open("wb", 0) as file:
        while True:
            file.seek(0)
            file.write(f"{len(state.ledger.steps):20} {state.operations:20}".encode())
            time.sleep(0.25)
