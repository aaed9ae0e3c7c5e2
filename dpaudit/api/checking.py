"""`check`: audit the user's own training code."""

import functools
import importlib
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import loky
from pydantic import Field

from dpaudit.api.results import Place, Result, stored
from dpaudit.checks import calls, probes, script
from dpaudit.checks.function import FunctionCheck
from dpaudit.core import plugins
from dpaudit.core.errors import AuditError
from dpaudit.core.settings import Settings, flatten, parse
from dpaudit.game import provenance
from dpaudit.game.sandbox import Sandbox
from dpaudit.game.stated import ClaimSettings

_SECONDS = {"function": 120.0, "script": 1800.0}


class _Options(Settings):
    records: int | None = Field(None, ge=1, le=10**7)
    mechanism: Literal["dp-sgd", "zeroth-order"] = "dp-sgd"
    runs: int | None = Field(None, ge=1, le=10**6)
    seed: int = Field(0, ge=0)
    workers: int | None = Field(None, ge=1)
    timeout: float | None = Field(None, gt=0)


def check(
    train: Place | Callable[..., Any],
    arguments: Sequence[str] = (),
    *,
    records: int | None = None,
    noise_multiplier: float | None = None,
    sample_rate: float | None = None,
    steps: int | None = None,
    epsilon: float | None = None,
    delta: float = 1e-5,
    mechanism: str = "dp-sgd",
    runs: int | None = None,
    confidence: float = 0.95,
    false_alarm: float = 0.001,
    seed: int = 0,
    timeout: float | None = None,
    out: Place | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> Result:
    """Test whether training code has the privacy that is claimed for it.

    Args:
        train: A function `train(model, dataset) -> model`, or its name as `"file.py:train"`, or
            the path of an Opacus script. It runs in other processes.
        arguments: The script's command-line arguments.
        records: How many (float vector, class index) pairs the function expects.
        noise_multiplier, sample_rate, steps: The claim, as the parameters of DP-SGD.
        epsilon: The claim as one number, in their place. A script needs neither form.
        mechanism: "zeroth-order" for a function that clips loss differences.
        runs: Trainings for the main probe, or of the script. More give more power.
        timeout: Seconds allowed for one training: 120 for a function, 1800 for a script.
        out: A folder for the runs and the report. Without it nothing is written.
        workers: Processes: by default one per core for a function, and one for a script, whose
            runs might write to the same files.
        scheduler: The address of a Dask scheduler, whose workers then do the runs. They must see
            the code's file at the same path.
    """
    stated = ClaimSettings.among(locals())
    given = {"records": records, "mechanism": mechanism, "runs": runs, "seed": seed}
    options = parse(_Options, dict(flatten(given | {"workers": workers, "timeout": timeout})))
    target = train if callable(train) else str(train)
    is_script = isinstance(target, str) and not plugins.is_plugin(target)
    code: Any = target
    if isinstance(target, str):
        code = Path(target if is_script else target.rpartition(":")[0]).resolve()
        if not code.is_file():
            raise AuditError(f"check: there is no file {str(code)!r}.")
    if not is_script and arguments:
        raise AuditError("check: only a script takes arguments after it, not a function.")
    if not is_script and (options.records is None or stated.claim is None):
        raise AuditError(
            "check: a function needs --records, and either --epsilon or all of "
            "--noise-multiplier, --sample-rate and --steps."
        )
    if is_script and (options.records or mechanism != "dp-sgd"):
        raise AuditError(
            "check: --records and --mechanism are for a function, as in FILE.py:train."
        )

    settings = dict(flatten(stated.model_dump() | given))
    name = target if isinstance(target, str) else getattr(target, "__name__", "train")
    identity = {
        "check": name,
        "arguments": list(arguments),
        **settings,
        "fingerprint": calls.source_digest(code),
    }
    context = {
        "versions": provenance.versions("torch", "dp-accounting"),
        "command": _command(target, name, settings, arguments),
    }
    if is_script:
        prepare = functools.partial(_server, "script_run", code, list(arguments), seed)
    else:
        prepare = functools.partial(_server, "trials", target, seed)
    size = workers or (1 if is_script else min(loky.cpu_count(), 8))
    seconds = timeout or _SECONDS["script" if is_script else "function"]
    with (
        _processes(scheduler, prepare, size, seconds) as sandbox,
        calls.workspace(Path(out) if out else None, identity) as folder,
    ):
        runner = calls.Runner(sandbox, folder, progress)
        if is_script:
            return stored(script.conduct(runner, stated, options.runs, **context), folder)
        claim, zeroth_order = stated.claim, mechanism == "zeroth-order"
        assert claim is not None and options.records is not None
        runs = options.runs or probes.default_runs(options.records, zeroth_order)
        found = FunctionCheck(runner, stated, claim, options.records, runs, zeroth_order).conduct(
            **context
        )
        return stored(found, folder)


def _processes(scheduler: str | None, prepare: Any, size: int, seconds: float) -> Any:
    if scheduler is None:
        return Sandbox(prepare, size, seconds)
    from dpaudit.game.cluster import Cluster

    return Cluster(scheduler, prepare, seconds)


def _server(module: str, *arguments: Any) -> Any:
    """Called in the sandbox, so that only it imports torch."""
    return importlib.import_module(f"dpaudit.checks.{module}").server(*arguments)


def _command(target: Any, name: str, settings: dict[str, Any], arguments: Sequence[str]) -> str:
    if callable(target):
        return f"dpaudit.check({name}, {', '.join(f'{k}={v!r}' for k, v in settings.items())})"
    words = ["dpaudit", "check", target, *provenance.flags(settings)]
    return shlex.join([*words, "--", *arguments] if arguments else words)
