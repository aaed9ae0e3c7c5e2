"""A function of data, ready for the game."""

import functools
import hashlib
import os
from collections.abc import Callable
from typing import Any

import cloudpickle
import loky

from dpaudit.blackbox import identity
from dpaudit.blackbox.game import TIMEOUT, Target
from dpaudit.blackbox.searched import bounds, calls, evidence, subject
from dpaudit.blackbox.searched.options import SearchOptions
from dpaudit.blackbox.searched.player import PlayerInputs
from dpaudit.core.errors import AuditError
from dpaudit.execution.isolation import Isolated
from dpaudit.execution.options import Execution
from dpaudit.execution.worker import pickled
from dpaudit.readers.columns import Format
from dpaudit.verdicts.claim import ClaimSettings

_MOST_WORKERS = 16


def of(
    code: str | Callable[..., Any],
    data: Any,
    neighbours: Any,
    domain: bounds.Given,
    form: Format,
    claimed: ClaimSettings,
    execution: Execution,
    **others: Any,
) -> Target:
    """`others` are the remaining `SearchOptions`."""
    known = bounds.parse(domain)
    written = [f"{name}={bound}".removeprefix("=") for name, bound in known.items()]
    options = SearchOptions.of(bounds=written, **others)
    _require_fit(options, claimed, data, neighbours)
    name, digest = identity.of(code)
    if neighbours is None:
        replaces = options.adjacency == "replace-one"
        found = subject.of_data(data, form, known, replaces, options.min_records)
    else:
        found = subject.of_pairs(neighbours)
    reference = code if isinstance(code, str) else None
    setup = PlayerInputs(
        reference or pickled(code), found.given, found.definitions, options.seed, claimed.delta
    )
    executor = execution.for_user_code(
        Isolated(functools.partial(calls.server, setup)),
        min(loky.cpu_count(), _MOST_WORKERS),
        options.timeout or TIMEOUT,
    )
    files = {
        key: os.fspath(value)
        for key, value in (("data", data), ("neighbours", neighbours))
        if isinstance(value, str | os.PathLike)
    }
    reading = {"header": form.header, "decimal": form.decimal, "sheet": form.sheet}
    settings = files | reading | options.model_dump(exclude={"timeout"})
    fingerprint = hashlib.sha256(digest.encode() + cloudpickle.dumps(found.given)).hexdigest()
    return Target(
        name,
        [code, *files.values()],
        settings,
        fingerprint,
        executor,
        lambda runner: evidence.evidence(runner, found, reference, claimed, options),
        ("pandas", "scikit-learn"),
        route="black-box",
    )


def _require_fit(
    options: SearchOptions, claimed: ClaimSettings, data: Any, neighbours: Any
) -> None:
    if claimed.event is not None:
        raise AuditError(
            "check: for a function of data, the claim is --epsilon and --delta alone. To test the "
            "parameters of DP-SGD, check the script, or a function train(model, dataset)."
        )
    if options.seconds and options.runs:
        raise AuditError("seconds: give either this or --runs as the budget, not both.")
    crafting = data is not None or options.bounds or options.adjacency or options.min_records
    if neighbours is not None and crafting:
        raise AuditError(
            "neighbours: they take the place of the search, and so of --data, --bounds, "
            "--adjacency and --min-records."
        )
