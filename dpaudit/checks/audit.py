"""The check of the user's training code, from its arguments to a stored result."""

import contextlib
import functools
import importlib.util
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import loky
from pydantic import Field

from dpaudit.checks.function import FunctionCheck
from dpaudit.checks.identity import source_digest
from dpaudit.checks.scripts import evidence as script
from dpaudit.checks.suites import SUITES
from dpaudit.core import plugins
from dpaudit.core.errors import AuditError, UserCodeError
from dpaudit.core.settings import Settings, flatten, parse
from dpaudit.execution.executor import Executor
from dpaudit.execution.options import Execution
from dpaudit.execution.resume import Runner
from dpaudit.results import provenance
from dpaudit.results.audit import Audit
from dpaudit.results.provenance import Provenance
from dpaudit.results.store import Place, Store
from dpaudit.verdicts.claim import Claim, ClaimSettings
from dpaudit.verdicts.evidence import Evidence
from dpaudit.verdicts.judge import judge

_FUNCTION_SECONDS, _SCRIPT_SECONDS = 120.0, 1800.0

Gather = Callable[[Runner], tuple[Evidence, Claim]]
"""A check's runs. They give its evidence and its claim, which a script states for itself."""


class Options(Settings):
    """The arguments of `check` that are not part of the claim."""

    records: int | None = Field(None, ge=1, le=10**7)
    mechanism: Literal["dp-sgd", "zeroth-order"] = "dp-sgd"
    runs: int | None = Field(None, ge=1, le=10**6)
    seed: int = Field(0, ge=0)
    timeout: float | None = Field(None, gt=0)
    stop_after: int | None = Field(None, ge=1)
    strict: bool = False

    @classmethod
    def of(cls, **values: Any) -> "Options":
        return parse(cls, dict(flatten(values)))


def conduct(
    train: Place | Callable[..., Any],
    arguments: Sequence[str],
    claimed: ClaimSettings,
    options: Options,
    out: Place | None,
    execution: Execution,
) -> Audit:
    """Check a function or a script, and keep its runs in `out`, if given, as they finish."""
    target = train if callable(train) else str(train)
    if isinstance(target, str) and not plugins.is_plugin(target):
        code: Any = _file(target)
        executor, gather = _script(code, arguments, claimed, options, execution)
    else:
        code = _file(target.rpartition(":")[0]) if isinstance(target, str) else target
        executor, gather = _function(target, arguments, claimed, options, execution)
    settings = dict(
        flatten(claimed.model_dump() | options.model_dump(exclude={"timeout", "strict"}))
    )
    name = target if isinstance(target, str) else getattr(target, "__name__", "train")
    identity = {"check": name, "arguments": list(arguments), **settings}
    identity["fingerprint"] = source_digest(code)
    origin = Provenance(
        "check",
        _command(target, name, settings | ({"strict": True} if options.strict else {}), arguments),
        provenance.versions("torch", "dp-accounting"),
    )
    with executor, _workspace(out, identity) as store:
        evidence, claim = gather(Runner(executor, store, execution.progress))
        return store.save(Audit.of(judge(evidence, claim, claimed, origin, options.strict)))


def _file(name: str) -> Path:
    if not (path := Path(name).resolve()).is_file():
        raise AuditError(f"check: there is no file {str(path)!r}.")
    return path


def _function(
    target: str | Callable[..., Any],
    arguments: Sequence[str],
    claimed: ClaimSettings,
    options: Options,
    execution: Execution,
) -> tuple[Executor, Gather]:
    if arguments:
        raise AuditError("check: only a script takes arguments after it, not a function.")
    if options.stop_after:
        raise AuditError("check: --stop-after is for a script. A function is checked whole.")
    if options.records is None or (claim := claimed.claim) is None:
        raise AuditError(
            "check: a function needs --records, and a claim: --sample-rate and --steps with "
            "--noise-multiplier or --epsilon, or else --epsilon alone."
        )
    suite = SUITES[options.mechanism](claimed, options.records, options.runs)
    executor = execution.for_user_code(
        functools.partial(_function_server, target, options.seed),
        min(loky.cpu_count(), 8),
        options.timeout or _FUNCTION_SECONDS,
    )
    return executor, lambda runner: (FunctionCheck(runner, suite, claim).evidence(), claim)


def _script(
    path: Path,
    arguments: Sequence[str],
    claimed: ClaimSettings,
    options: Options,
    execution: Execution,
) -> tuple[Executor, Gather]:
    if options.records or options.mechanism != "dp-sgd":
        raise AuditError(
            "check: --records and --mechanism are for a function, as in FILE.py:train."
        )
    prepare = functools.partial(_script_server, path, list(arguments), options.seed)
    executor = execution.for_user_code(prepare, 1, options.timeout or _SCRIPT_SECONDS)
    return executor, lambda runner: script.gather(
        runner, claimed, options.runs or 1, options.stop_after
    )


def _function_server(target: str | Callable[..., Any], seed: int) -> Callable[[Any], Any]:
    from dpaudit.checks.trainers import function  # Here, so that only the sandbox imports torch.

    return function.server(target, seed)


def _script_server(path: Path, arguments: list[str], seed: int) -> Callable[[Any], Any]:
    if importlib.util.find_spec("opacus") is None:
        raise AuditError("check: auditing a script needs Opacus: pip install opacus.")
    from dpaudit.checks.trainers.script import run

    return functools.partial(run.run, path, arguments, seed)


@contextlib.contextmanager
def _workspace(out: Place | None, identity: dict[str, Any]) -> Iterator[Store]:
    """The check's store. If it fails before any run, the mended code may use the same folder."""
    with Store.claimed(out, identity) as store:
        try:
            yield store
        except AuditError as error:
            if store.release_if_unused() or not isinstance(error, UserCodeError):
                raise
            raise UserCodeError(f"{error}\nFinished runs are kept: --out {out} resumes.") from None


def _command(target: Any, name: str, settings: dict[str, Any], arguments: Sequence[str]) -> str:
    if callable(target):
        return f"dpaudit.check({name}, {', '.join(f'{k}={v!r}' for k, v in settings.items())})"
    words = ["dpaudit", "check", target, *provenance.flags(settings)]
    return shlex.join([*words, "--", *arguments] if arguments else words)
