"""One run of an unchanged Opacus script, with canaries planted."""

import functools
import multiprocessing
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dpaudit.checks.script import ScriptCall
from dpaudit.checks.trainers.opacus_hooks import Planter
from dpaudit.checks.trainers.seeding import seed_everything
from dpaudit.core import plugins, randomness
from dpaudit.core.errors import AuditError

_QUIETEST = 4096


def server(path: Path, arguments: list[str], seed: int) -> Callable[[ScriptCall], dict[str, Any]]:
    try:
        import opacus  # noqa: F401 (Imported once here, and not in every forked run.)
    except ImportError:
        raise AuditError("check: auditing a script needs Opacus: pip install opacus.") from None
    torch.optim.SGD([torch.zeros(1)])  # The first optimizer costs a second of imports.
    return functools.partial(_forked, functools.partial(_run, path, arguments, seed))


def _forked(run: Callable[[ScriptCall], dict[str, Any]], call: ScriptCall) -> dict[str, Any]:
    """Run in a fork, as a script expects a fresh interpreter. Elsewhere the caller restarts."""
    if sys.platform != "linux":
        return run(call)
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def child() -> None:
        try:
            sender.send(run(call))
        except AuditError as error:
            sender.send(error)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    sender.close()
    try:
        result = receiver.recv()
    except EOFError:
        process.join()
        raise AuditError(f"The script ended its process with status {process.exitcode}.") from None
    process.join()
    if isinstance(result, AuditError):
        raise result
    return result


def _run(path: Path, arguments: list[str], seed: int, call: ScriptCall) -> dict[str, Any]:
    from opacus import PrivacyEngine
    from opacus.data_loader import DPDataLoader

    rng = randomness.generator(randomness.block_seed(seed, call.index))
    original, seen = PrivacyEngine.make_private, dict[str, Any]()

    @functools.wraps(original)
    def make_private(engine: Any, **options: Any) -> Any:
        if seen:
            raise AuditError(
                f"{path.name} calls make_private more than once. Audit one training at a time."
            )
        made = original(engine, **options)
        module, optimizer, loader = made[0], made[1], made[-1]
        poisson = isinstance(loader, DPDataLoader)
        rate = loader.sample_rate if poisson else 1 / len(loader)
        seen.update(engine=engine, module=options["module"], poisson=poisson, rate=rate)
        used = ours if engine.secure_mode else (optimizer.generator or torch).initial_seed()
        seen["seed"] = "" if used == ours else str(used)
        seed_everything(rng)
        seen["buffers"] = [buffer.clone() for buffer in options["module"].buffers()]
        if not engine.secure_mode:  # Runs must be independent even if the script fixes its seed.
            fresh = torch.Generator(optimizer.params[0].device)
            optimizer.generator = fresh.manual_seed(int(rng.integers(2**63)))
        seen["planter"] = Planter(module, optimizer, rate, np.array(call.coordinates, int), rng)
        return made

    PrivacyEngine.make_private = make_private
    # The same start in every run, so that the weights which were quiet in the first stay so.
    seed_everything(randomness.generator(randomness.audit_seed(seed, randomness.Stream.START)))
    ours = torch.initial_seed()
    sys.argv, sys.path[:0] = [str(path), *arguments], [str(path.parent)]
    with plugins.user_code(f"The script {path.name}"):
        try:
            runpy.run_path(str(path), run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise
    if not seen:
        raise AuditError(
            f"{path.name} never called PrivacyEngine.make_private, so there is no claim to read. "
            "To check other code, name its function: dpaudit check FILE.py:train."
        )
    return _observed(seen, rng)


def _observed(seen: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    planter: Planter = seen["planter"]
    if planter.steps == 0:
        raise AuditError("The script made a private optimizer, but never took a step with it.")
    # If the accountant saw no step, the claim is what it would have recorded.
    unrecorded = [(planter.optimizer.noise_multiplier, seen["rate"], planter.steps)]
    buffers = zip(seen["buffers"], seen["module"].buffers(), strict=False)
    shuffled = (
        rng.permutation(len(planter.start)) if not len(planter.coordinates) else np.zeros(0, int)
    )
    return {
        "history": np.array(seen["engine"].accountant.history or unrecorded, dtype=float),
        "clip": float(planter.optimizer.max_grad_norm),
        "steps": planter.steps,
        "bypassed": planter.bypassed,
        "poisson": seen["poisson"],
        "seed": seen["seed"],
        "buffers_changed": any(not torch.equal(a.cpu(), b.cpu()) for a, b in buffers),
        "parameters": len(planter.start),
        "quietest": shuffled[
            np.argsort(planter.activity.numpy()[shuffled], kind="stable")[:_QUIETEST]
        ],
        "member": planter.member,
        "scores": (planter.start - planter.weights()).numpy()[planter.coordinates],
    }
