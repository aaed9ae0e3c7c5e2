"""The check of a training script, from its arguments to a stored result."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from pydantic import Field

from dpaudit import accountants
from dpaudit.core import wrong_files
from dpaudit.core.errors import AuditError
from dpaudit.core.settings import Settings, flatten
from dpaudit.execution.options import Execution
from dpaudit.results import folder as folders
from dpaudit.results import provenance, redaction
from dpaudit.results.audit import Audit
from dpaudit.results.provenance import Provenance
from dpaudit.results.store import Place, Store
from dpaudit.tracing import evidence, refusals
from dpaudit.tracing.experiments import Experiments
from dpaudit.tracing.launcher import Launcher
from dpaudit.tracing.ledger import MOST_PROCESSES, RunSpec
from dpaudit.tracing.premises.faults import BLACK_BOX
from dpaudit.verdicts.claim import ClaimSettings
from dpaudit.verdicts.judge import Policy, judge

_SECONDS = 1800.0


class ScriptOptions(Settings):
    """The arguments of `check` for a script, beside its claim."""

    data: str | None = None
    unit: str | None = None
    release: list[str] = []
    keep: bool = False
    stop_after: int | None = Field(None, ge=1)
    processes: int | None = Field(None, ge=1, le=MOST_PROCESSES)
    runs: int | None = Field(None, ge=1, le=1000)
    seed: int = Field(0, ge=0)
    timeout: float | None = Field(None, gt=0)


def run(
    name: str,
    arguments: Sequence[str],
    claimed: ClaimSettings,
    options: ScriptOptions,
    policy: Policy,
    out: Place | None,
    execution: Execution,
) -> Audit:
    """Run the script several times, and judge what the runs show."""
    if execution.scheduler is not None:
        raise AuditError("--scheduler: a script's runs are pinned to each other, and run here.")
    if claimed.delta == 0:
        raise AuditError(f"{accountants.NEVER_PURE} {BLACK_BOX}")
    script, data = _file(name, "check"), options.data and _file(options.data, "--data")
    if remedy := wrong_files.advice(script, "recipe", "weights", "table"):
        raise AuditError(f"check: {name} is no Python script. {remedy}")
    refusals.require_watchable(script)
    if options.unit and not data:
        raise AuditError(
            "--unit names a column of the file that --data gives. Without a file, say "
            "dpaudit.private(..., unit=users) in the script."
        )
    stated = claimed.model_dump() | options.model_dump(exclude={"timeout"})
    settings = {key: value for key, value in flatten(stated) if value is not False and value != []}
    shown = redaction.words(arguments)
    identity = {"check": name, "arguments": shown, **settings}
    if out:
        folders.require_free(Path(out), identity)
    hashes, commit, weights = provenance.hashes(name, options.data), provenance.commit(script), {}
    if execution.progress:
        kept = "The last is the real one" if options.keep else "None of them changes your files"
        print(
            f"dpaudit runs {script.name} about five times, and starts it a few more. {kept}.",
            file=sys.stderr,
            flush=True,
        )
    with Launcher.of(script, options.timeout or _SECONDS, execution.progress) as launcher:
        spec = RunSpec(
            script,
            tuple(map(str, arguments)),
            launcher.scratch,
            real=options.keep,
            stop_after=options.stop_after,
            processes=options.processes,
            data_file=data or None,
            unit=options.unit,
            released=tuple(map(Path, options.release)),
            seed=options.seed,
        )
        experiments = Experiments(
            launcher, spec, options.runs or 1, execution.workers, claimed.delta
        )
        runs = experiments.run()
        found, claim = evidence.evidence(runs, claimed, experiments.confirms)
    watch = runs.watch
    if not (watch.steps or watch.outputs or watch.has_backward):
        raise AuditError(
            f"{name} trained nothing: it took no gradient, and added no noise to a sum."
        )
    if options.release and not watch.stopped and not any(o.is_file for o in watch.outputs.values()):
        raise AuditError(f"--release: the script did not write {' or '.join(options.release)}.")
    if options.keep:
        files = {key: one for key, one in watch.outputs.items() if one.digests or options.release}
        hashes |= {key: one.sha256 for key, one in files.items() if one.sha256}
        trained = {key: one for key, one in files.items() if one.sha256 and one.digests}
        noised = {key: one for key, one in trained.items() if one.is_noised}  # So no manifest.
        weights = {key: one.sha256 for key, one in (noised or trained).items()}
    command = provenance.call("check", [name], settings | policy.options) or ""
    command += f" -- {shlex.join(shown)}" * bool(shown)
    origin = Provenance(
        "script",
        command,
        provenance.versions(*watch.libraries, "dp-accounting"),
        hashes,
        weights=weights,
        commit=commit,
        code=name,
    )
    point = judge(found, claim, claimed, origin, policy)
    with Store.claimed(out, identity) as store:
        store.clear()
        return store.save(Audit.of(point))


def _file(name: str, key: str) -> Path:
    if not (path := Path(name).resolve()).is_file():
        raise AuditError(f"{key}: there is no file {name!r}.")
    return path
