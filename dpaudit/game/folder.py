"""An audit's folder: claimed by one audit and one process, and written atomically."""

import contextlib
import hashlib
import io
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from dpaudit.core.errors import AuditError
from dpaudit.core.settings import flatten
from dpaudit.game.result import FORMAT

DEFAULT_PARENT = Path("dpaudit-out")
MANIFEST = "audit.json"
_OURS = ("result.json", "scores.csv", "claim.csv", "recipe.toml", "report.html", "blocks", "points")
_FIGURES = ("gap", "roc", "scores", "accuracy")


def default_for(name: str, identity: Mapping[str, Any]) -> Path:
    """A folder that the same audit finds again, and that no other audit picks."""
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return DEFAULT_PARENT / f"{name}-{digest[:8]}"


def write(path: Path, content: str | bytes) -> None:
    """Whatever happens, `path` holds either its old content or all of the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise AuditError(
            f"Cannot write {path}: {error.strerror}. Finished work is kept: put that right and "
            "run the same command again."
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
        version = int(stored["format"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise AuditError(f"{path} is damaged, or was not written by dpaudit ({error}).") from None
    if version > FORMAT:
        raise AuditError(f"{path} has format {version}, from a newer dpaudit. Upgrade to read it.")
    return stored


@contextlib.contextmanager
def claimed(folder: Path, identity: Mapping[str, Any], **extras: Any) -> Iterator[dict[str, Any]]:
    """Hold `folder` for the audit that `identity` describes, and give its manifest.

    `extras` are stored with a new audit. One that is resumed keeps those it started with.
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
            write(folder / MANIFEST, json.dumps(manifest, indent=2))
        yield manifest
    finally:
        lock.release()


def require_free(folder: Path, identity: Mapping[str, Any]) -> dict[str, Any] | None:
    """The manifest if the folder holds this audit, None if it is free, and otherwise an error."""
    if not os.path.exists(folder / MANIFEST):
        names = [*_OURS, *(f"{name}.{kind}" for name in _FIGURES for kind in ("png", "pdf"))]
        if clashes := [name for name in names if os.path.exists(folder / name)]:
            raise AuditError(
                f"--out: {folder} already holds {clashes[0]}, which this audit would overwrite. "
                "Choose another folder."
            )
        return None
    manifest = read_json(folder / MANIFEST)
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
        raise AuditError(f"--out: {folder} holds a different audit ({how}). Choose another folder.")
    return manifest


def save_block(folder: Path, name: str, arrays: Mapping[str, Any]) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    write(_block_path(folder, name), buffer.getvalue())


def load_block(folder: Path, name: str) -> dict[str, np.ndarray] | None:
    """None if the block is missing or damaged: either way it has to be trained."""
    try:
        with _block_path(folder, name).open("rb") as file, np.load(file) as stored:
            return dict(stored)
    except (OSError, ValueError, EOFError, TypeError, NotImplementedError, zipfile.BadZipFile):
        return None


def _block_path(folder: Path, name: str) -> Path:
    return folder / "blocks" / f"{name}.npz"
