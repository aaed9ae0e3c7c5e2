"""The store: every kind of audit keeps its blocks and its result here, and is read back here."""

import contextlib
import dataclasses
import hashlib
import os
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
import tomli_w

from dpaudit.core import plugins
from dpaudit.core.curves import TradeoffCurve
from dpaudit.core.errors import AuditError, listed
from dpaudit.results import files, provenance, redaction
from dpaudit.results import folder as folders
from dpaudit.results.audit import Audit, Point
from dpaudit.results.schema import AccountantTest, Collection, Outcome

Place = str | os.PathLike[str]


@dataclass(frozen=True)
class Store:
    """One audit's folder. With no `folder` it keeps nothing."""

    folder: Path | None = None
    manifest: Mapping[str, Any] = field(default_factory=dict)
    """The content of `audit.json`."""

    @classmethod
    @contextlib.contextmanager
    def claimed(
        cls, out: Place | None, identity: folders.Identity, extras: Mapping[str, Any] | None = None
    ) -> Iterator["Store"]:
        """Hold the folder `out` for the audit that `identity` describes: see `folder.claimed`."""
        if not out:
            yield cls(None, extras or {})
            return
        with folders.claimed(Path(out), identity, extras or {}) as manifest:
            try:
                yield cls(Path(out), manifest)
            except KeyboardInterrupt as stop:
                if any(Path(out).glob("**/blocks/*.npz")):
                    stop.__notes__ = [f"Finished work is kept: {resuming(out)}."]
                raise

    def load_block(self, name: str) -> dict[str, np.ndarray] | None:
        """A finished job's arrays, or None if they are missing or damaged."""
        return files.read_arrays(self.folder / "blocks" / f"{name}.npz") if self.folder else None

    def save_block(self, name: str, arrays: Mapping[str, Any]) -> None:
        if self.folder:
            files.write_arrays(self.folder / "blocks" / f"{name}.npz", arrays)

    @property
    def is_finished(self) -> bool:
        return self.folder is not None and (self.folder / "result.json").exists()

    def clear(self) -> None:
        """Remove the result and the blocks, and keep the folder for the same audit."""
        if self.folder:
            for path in [*folders.results_in(self.folder), *self.folder.glob("blocks/*.npz")]:
                path.unlink()

    def release_if_unused(self) -> bool:
        """Free the folder for another audit if no job has finished, and say whether it is free."""
        if self.folder and any(self.folder.glob("blocks/*.npz")):
            return False
        if self.folder:
            (self.folder / folders.MANIFEST).unlink()
        return True

    def save_recipe(self, values: Mapping[str, Any], versions: Mapping[str, str]) -> None:
        if self.folder:
            made_with = ", ".join(f"{name} {version}" for name, version in versions.items())
            values = redaction.settings(provenance.with_paths(values, self._from_here))
            files.write(self.folder / "recipe.toml", f"# {made_with}\n\n{tomli_w.dumps(values)}")

    def _from_here(self, name: str) -> str:
        """A relative path as seen from this folder, unless that would spell out where we run."""
        assert self.folder is not None
        file = name.rpartition(":")[0] if plugins.is_plugin(name) else name
        folder, here = self.folder.resolve(), Path.cwd()
        if os.path.isabs(file) or not Path(file).suffix or not os.path.exists(file):
            return name
        up = os.path.relpath(here, folder)
        return os.path.join(up, name) if folder.is_relative_to(here) else name

    def point_folder(self, index: int) -> Path | None:
        """The folder of a sweep's point, which is a stored audit of its own."""
        return _point_folder(self.folder, index) if self.folder else None

    def save(self, audit: Audit) -> Audit:
        """Write the result, and return the audit with its folder.

        `result.json` goes last, because its presence marks the audit as finished.
        """
        if self.folder:
            if isinstance(audit.result, Outcome):
                _save_point(audit.points[0], self.folder)
            files.write(self.folder / "result.json", audit.result.to_json() + "\n")
        return dataclasses.replace(audit, folder=self.folder)


def resuming(out: Place) -> str:
    return f"run the same command again with --out {shlex.quote(str(out))} to resume"


def save_scored(point: Point, out: Place | None) -> Audit:
    """Store a result that took no training. Its identity is its scores and its claim."""
    if not out:
        return Audit.of(point)
    outcome = point.outcome
    identity = outcome.model_dump(include={"delta", "confidence", "false_alarm", "threat_model"})
    identity["claim"] = outcome.claim.description if outcome.claim else None
    data = point.scores.tobytes() + point.member.tobytes()
    if outcome.auc is None:  # It has only counts.
        data = outcome.model_dump_json(include={"gauge", "canaries", "mu_lower"}).encode()
    identity["scores"] = hashlib.sha256(data).hexdigest()
    with Store.claimed(out, identity) as store:
        return store.save(Audit.of(point))


def load(folder: Path) -> Audit:
    """The finished audit of any kind that `folder` holds."""
    path = folder / "result.json"
    if not path.is_file():
        if (folder / folders.MANIFEST).is_file():
            raise AuditError(
                f"{folder} holds an unfinished audit. Run its command again to resume."
            )
        inside = listed(str(one.parent) for one in sorted(folder.glob("*/result.json")))
        hint = f" Name the audits in it: {inside}." if inside else ""
        raise AuditError(f"{folder} holds no audit: there is no result.json in it.{hint}")
    stored = {"route": None} | files.read_json(path)
    try:
        if stored["route"] == "accountant":
            return Audit(AccountantTest.model_validate(stored), folder=folder)
        if stored["route"] != "sweep":
            outcome = Outcome.model_validate(stored)
            return Audit(outcome, [_load_point(outcome, folder)], folder)
        sweep = Collection.model_validate(stored)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise AuditError(f"{path} is damaged ({place}: {first['msg']}).") from None
    points = [_load_point(one, _point_folder(folder, i)) for i, one in enumerate(sweep.points)]
    return Audit(sweep, points, folder)


def _point_folder(folder: Path, index: int) -> Path:
    return folder / "points" / f"{index:03d}"


def _save_point(point: Point, folder: Path) -> None:
    if point.outcome.witness:
        files.write(folder / "witness.py", point.outcome.witness.code)
    if point.outcome.auc is None:
        return
    columns = {"score": point.scores.ravel(), "member": point.member.ravel().astype(np.int8)}
    if point.scores.ndim == 2:
        columns["run"] = np.arange(point.scores.size) // point.scores.shape[1]
    files.write_columns(folder / "scores.csv", columns, point.terms.columns())
    if point.claim is not None:
        files.write_columns(folder / "claim.csv", {"fpr": point.claim.fpr, "tpr": point.claim.tpr})


def _load_point(outcome: Outcome, folder: Path) -> Point:
    if outcome.auc is None:
        return Point.without_scores(outcome)
    scores, member = files.read_columns(folder / "scores.csv")
    if ((member == 1).sum(), (member != 1).sum()) != (outcome.members, outcome.non_members):
        raise AuditError(f"{folder / 'scores.csv'} does not hold the scores of its result.json.")
    claim = TradeoffCurve(*files.read_columns(folder / "claim.csv")) if outcome.claim else None
    shape = (-1, outcome.canaries) if outcome.canaries > 1 else (-1,)
    return Point(outcome, scores.reshape(shape), member.reshape(shape) == 1, claim)
