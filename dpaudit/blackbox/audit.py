"""The check of the user's code, from its arguments to a stored result."""

import contextlib
import dataclasses
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from dpaudit.blackbox.game import Target
from dpaudit.core.errors import AuditError, UserCodeError
from dpaudit.core.settings import flatten
from dpaudit.execution.executor import Executor
from dpaudit.execution.resume import Arrays, Runner, Stale
from dpaudit.results import provenance
from dpaudit.results.audit import Audit
from dpaudit.results.provenance import Provenance
from dpaudit.results.store import Place, Store, resuming
from dpaudit.verdicts.claim import ClaimSettings
from dpaudit.verdicts.evidence import Evidence
from dpaudit.verdicts.judge import Policy, judge

_IF_THEY_REPEAT = "Stored runs are reused only if the code still gives the same results."


def run(
    code: Place | Callable[..., Any] | None,
    target: Target,
    claimed: ClaimSettings,
    policy: Policy,
    out: Place | None,
    progress: bool,
) -> Audit:
    """Play against the code, and keep its runs in `out`, if given, as they finish."""
    settings = dict(flatten(claimed.model_dump() | target.settings))
    settings = {key: value for key, value in settings.items() if value is not False and value != []}
    identity = {"check": target.name, "arguments": [], **settings}
    identity |= {"fingerprint": target.fingerprint}
    origin = Provenance(
        target.route,
        _command(code, target.name, settings | policy.options),
        provenance.versions(*target.libraries),
        provenance.hashes(*target.files),
        code=None if code is None else target.name,
    )
    with target.executor as executor, _workspace(out, identity) as store:
        evidence = _play(target, executor, store, progress)
        return store.save(Audit.of(judge(evidence, claimed.claim, claimed, origin, policy)))


@dataclass
class _Replacing:
    """A store whose content is not to be used, and goes once there is a new run to keep."""

    store: Store
    cleared: bool = False

    def load_block(self, name: str) -> Arrays | None:
        return None

    def save_block(self, name: str, arrays: Mapping[str, Any]) -> None:
        if not self.cleared:
            self.store.clear()
            self.cleared = True
        self.store.save_block(name, arrays)


def _play(target: Target, executor: Executor, store: Store, progress: bool) -> Evidence:
    """Resume an unfinished check if its runs still repeat, and otherwise start again.

    Code can change where no fingerprint sees it: in a package, a configuration file or a global.
    """
    note = "No stored run was reused: the folder held a finished check, which was done again."
    if not store.is_finished:
        runner = Runner(executor, store, progress, confirms=True)
        try:
            evidence = target.play(runner)
        except Stale:
            executor.restart()
            note = (
                "No stored run was reused: they do not repeat, so the code has changed, or draws "
                "randomness that --seed does not fix."
            )
        else:
            note = (
                f"{len(runner.reused):,} stored runs were reused, after one of each kind repeated."
            )
            return _noting(evidence, note) if runner.reused else evidence
    evidence = target.play(Runner(executor, _Replacing(store), progress))
    return _noting(evidence, note)


def _noting(evidence: Evidence, note: str) -> Evidence:
    return dataclasses.replace(evidence, warnings=[*evidence.warnings, note])


@contextlib.contextmanager
def _workspace(out: Place | None, identity: dict[str, Any]) -> Iterator[Store]:
    """The check's store. If it fails before any run, the mended code may use the same folder."""
    try:
        with Store.claimed(out, identity) as store:
            try:
                yield store
            except AuditError as error:
                if not out or store.is_finished or store.release_if_unused():
                    raise
                if not isinstance(error, UserCodeError):
                    raise
                kept = f"Finished runs are kept: {resuming(out)}. {_IF_THEY_REPEAT}"
                raise UserCodeError(f"{error}\n{kept}") from None
    except KeyboardInterrupt as stop:
        if hasattr(stop, "__notes__"):
            stop.add_note(_IF_THEY_REPEAT)
        raise


def _command(code: Any, name: str, settings: dict[str, Any]) -> str:
    if callable(code):
        return f"dpaudit.check({name}, {', '.join(f'{k}={v!r}' for k, v in settings.items())})"
    words = ["dpaudit", "check", *([] if code is None else [name]), *provenance.flags(settings)]
    return shlex.join(words)
