"""Who may use a folder: one audit, named by its identity, and one process at a time."""

import contextlib
import datetime
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from dpaudit.core.errors import AuditError
from dpaudit.core.settings import flatten
from dpaudit.results import files
from dpaudit.results.schema import FORMAT

DEFAULT_PARENT = Path("dpaudit-out")
MANIFEST = "audit.json"
_FIGURES = ("noise", "gap", "steps", "roc", "scores", "accuracy")
_RESULTS = (
    *("result.json", "scores.csv", "claim.csv", "recipe.toml", "report.html", "witness.py"),
    *(f"{name}.{kind}" for name in _FIGURES for kind in ("png", "pdf")),
)

Identity = Mapping[str, Any]
"""The settings that make two audits the same."""


class Taken(AuditError):
    """The folder holds a different audit."""


def default_for(name: str, identity: Identity) -> Path:
    """A folder that the same audit finds again, and that no other audit picks."""
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return DEFAULT_PARENT / f"{name}-{digest[:8]}"


def stored_manifest(folder: Path) -> dict[str, Any]:
    """The manifest of the audit in `folder`, or an empty one."""
    return files.read_json(folder / MANIFEST) if os.path.exists(folder / MANIFEST) else {}


def results_in(folder: Path) -> list[Path]:
    """The files of a finished audit that are there, `result.json` first."""
    return [folder / name for name in _RESULTS if (folder / name).exists()]


def remove_figures(folder: Path) -> None:
    for path in results_in(folder):
        if path.stem in _FIGURES and path.suffix != ".csv":
            path.unlink()


def fresh_for(name: str) -> Path:
    """A folder that no audit has used, for code whose inputs may have changed unseen."""
    return DEFAULT_PARENT / f"{name}-{datetime.datetime.now():%Y%m%d-%H%M%S-%f}"


@contextlib.contextmanager
def claimed(folder: Path, identity: Identity, extras: Mapping[str, Any]) -> Iterator[Any]:
    """Lock `folder` for the audit that `identity` describes, and yield its manifest.

    `extras` go into a new audit's manifest. One that is resumed keeps those it started with.
    """
    identity = json.loads(json.dumps(identity))
    require_free(folder, identity)  # Before anything is created, so that a refusal leaves no trace.
    lock = filelock.FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise AuditError(
            f"--out: another dpaudit process is working in {folder}. Wait for it to end."
        ) from None
    except OSError as error:
        raise AuditError(f"--out: cannot use {folder}: {error.strerror}.") from None
    try:
        if (manifest := require_free(folder, identity)) is None:
            manifest = {"format": FORMAT, "identity": identity, **extras}
            files.write(folder / MANIFEST, json.dumps(manifest, indent=2))
        yield manifest
    finally:
        lock.release()


def require_free(folder: Path, identity: Identity) -> dict[str, Any] | None:
    """The manifest if the folder holds this audit, None if it is free, and otherwise an error."""
    if not os.path.exists(folder / MANIFEST):
        if clashes := [
            name for name in (*_RESULTS, "blocks", "points") if os.path.exists(folder / name)
        ]:
            raise AuditError(
                f"--out: {folder} already holds {clashes[0]}, which this audit would overwrite. "
                "Choose another folder."
            )
        return None
    manifest = files.read_json(folder / MANIFEST)
    theirs, ours = dict(flatten(manifest.get("identity", {}))), dict(flatten(identity))
    if differing := [key for key in {**ours, **theirs} if theirs.get(key) != ours.get(key)]:
        key = differing[0]
        how = f"{key.removeprefix('recipe.')} is {theirs.get(key)!r} there, {ours.get(key)!r} here"
        if key == "fingerprint":
            how = "its code, data, model or adversary differ"
        if differing == ["recipe.models"]:
            raise AuditError(
                f"--out: {folder} holds this audit with {theirs[key]} models. That number cannot "
                "change: choosing it after seeing a result would inflate the error rate. Only an "
                "audit started with anytime = true can grow. Choose another folder."
            )
        raise Taken(f"--out: {folder} holds a different audit ({how}). Choose another folder.")
    return manifest
