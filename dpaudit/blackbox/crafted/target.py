"""The kinds of code that are checked by probes: a function on torch or on arrays, or a command."""

import functools
import os
from collections.abc import Callable
from typing import Any, Literal

import loky
from pydantic import Field

from dpaudit.blackbox import identity
from dpaudit.blackbox.crafted import evidence
from dpaudit.blackbox.crafted.probes.base import Setting
from dpaudit.blackbox.crafted.suites import SUITES
from dpaudit.blackbox.crafted.trainers import arrays, command
from dpaudit.blackbox.game import TIMEOUT, Target
from dpaudit.core import memory
from dpaudit.core.errors import AuditError
from dpaudit.core.settings import Settings, flatten, parse
from dpaudit.execution.executor import Executor, Prepare
from dpaudit.execution.isolation import Isolated
from dpaudit.execution.options import Execution
from dpaudit.execution.resume import Runner
from dpaudit.gauge.steps import StepSizes
from dpaudit.results import redaction
from dpaudit.results.store import Place
from dpaudit.verdicts.claim import ClaimSettings
from dpaudit.verdicts.evidence import Evidence

MOST_DENSE_RECORDS = 20_000
_MOST_RECORDS, _BYTES_PER_RECORD = 10**7, 2500
_FEWER = (
    "Check the same code with fewer, such as --records 1000: let it take the number of records "
    "from its input, and keep the noise multiplier, sampling rate and steps. The claim depends on "
    "those alone."
)
_A_COMMAND = "a command runs out of sight"
PairedRuns = Callable[..., Evidence | str]
"""Makes a function's paired runs, given its code, form, records, claim, seed and time limit."""


class ProbeOptions(Settings):
    """The arguments of `check` that are not part of the claim."""

    command: str | None = None
    arrays: bool = False
    records: int | None = Field(None, ge=1)
    mechanism: Literal["dp-sgd", "zeroth-order"] = "dp-sgd"
    schedule: Literal["constant", "linear", "cosine"] | None = None
    runs: int | None = Field(None, ge=1, le=10**6)
    seed: int = Field(0, ge=0)
    timeout: float | None = Field(None, gt=0)

    @classmethod
    def of(cls, **values: Any) -> "ProbeOptions":
        return parse(cls, dict(flatten(values)))


def of(
    train: Place | Callable[..., Any] | None,
    claimed: ClaimSettings,
    options: ProbeOptions,
    execution: Execution,
    paired: PairedRuns,
) -> Target:
    if (train is None) == (options.command is None):
        raise AuditError("check: give either FILE.py:FUNCTION, SCRIPT.py, or --command.")
    timeout = options.timeout or TIMEOUT
    settings = options.model_dump(exclude={"timeout"})
    if options.command is not None:
        words = command.words_of(options.command)
        settings["command"] = redaction.line(options.command, words)
        prepare = functools.partial(command.server, words, timeout, options.seed)
        # The command's own limit comes first, so that its output can be shown.
        files = [word for word in words if os.path.isfile(word)]
        probed = _probed(prepare, timeout + 60, claimed, options, execution, lambda: _A_COMMAND)
        return Target("command", files, settings, "", *probed, ("dp-accounting",), route="probes")
    code = train if callable(train) else str(train)
    name, digest = identity.of(code)
    prepare = functools.partial(arrays.server if options.arrays else _on_torch, code, options.seed)
    libraries = ("dp-accounting",) if options.arrays else ("torch", "dp-accounting")
    form = "arrays" if options.arrays else options.mechanism
    once = functools.cache(
        lambda: paired(code, form, options.records, claimed, options.seed, timeout)
    )
    probed = _probed(prepare, timeout, claimed, options, execution, once)
    return Target(name, [code], settings, digest, *probed, libraries, route="probes")


def _probed(
    prepare: Prepare,
    timeout: float,
    claimed: ClaimSettings,
    options: ProbeOptions,
    execution: Execution,
    paired: evidence.Paired,
) -> tuple[Executor, Callable[[Runner], Evidence]]:
    dense = options.arrays or options.command is not None
    most = min(_MOST_RECORDS, memory.capacity() // _BYTES_PER_RECORD)
    if (options.records or 0) > (most := MOST_DENSE_RECORDS if dense else most):
        raise AuditError(f"records: the probes fit in memory only up to {most:,} records. {_FEWER}")
    if options.records is None or claimed.claim is None:
        raise AuditError(
            "check: a function or a command needs --records, and a claim: --sample-rate and "
            "--steps with --noise-multiplier or --epsilon, or else --epsilon alone. For a function "
            "of one data set, give --data."
        )
    suite = SUITES[options.mechanism](claimed, Setting(options.records, dense), options.runs)
    sizes = StepSizes.declared(options.schedule)
    workers = min(loky.cpu_count(), 2 if dense and options.records > 2000 else 8)
    executor = execution.for_user_code(Isolated(prepare), workers, timeout)
    return executor, lambda runner: evidence.evidence(runner, suite, sizes, paired)


def _on_torch(code: str | Callable[..., Any], seed: int) -> Callable[[Any], Any]:
    from dpaudit.blackbox.crafted.trainers import (
        function,  # Here, so that only the sandbox imports torch.
    )

    return function.server(code, seed)
