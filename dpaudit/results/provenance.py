"""How to get an audit again: its command, its code, and the libraries that it ran on."""

import contextlib
import datetime
import functools
import hashlib
import inspect
import json
import os
import platform
import re
import shlex
import subprocess
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from dpaudit.core import plugins
from dpaudit.core.settings import flatten
from dpaudit.results import redaction
from dpaudit.results.schema import Route
from dpaudit.tasks.settings import FROM_PYTHON

COMMANDS: dict[Route, str] = {
    "recipe": "run",
    "script": "check",
    "inspections": "check",
    "probes": "check",
    "black-box": "check",
    "gauge": "checkpoint",
    "canaries": "checkpoint",
    "membership": "membership",
    "scores": "estimate",
}
"""The command of each route, which is a result's `kind`."""
PATH_KEYS = (
    *("task.loss", "task.data", "task.folder", "task.model"),
    *("adversary.name", "adversary.path", "mechanism.name", "mechanism.strategy"),
)
"""The keys of a recipe whose value may be a file, or `file.py:name`."""
_BESIDE_WEIGHTS = (".json", ".md", ".txt", ".yaml", ".jinja", ".model", "training_args.bin")
_WORD = re.compile(r"(?!(true|false|nan|inf|infinity)$)[a-z][\w./:-]*", re.IGNORECASE)


def today() -> str:
    return datetime.datetime.now(datetime.UTC).date().isoformat()


@dataclass(frozen=True)
class Provenance:
    """The fields of a result that say how it was made."""

    route: Route
    command: str | None
    versions: dict[str, str]
    hashes: dict[str, str] = field(default_factory=dict)
    recipe: dict[str, Any] | None = None
    swept: dict[str, Any] = field(default_factory=dict)
    date: str = field(default_factory=today)
    weights: dict[str, str] = field(default_factory=dict)
    commit: str | None = None
    code: str | None = None


def versions(*libraries: str) -> dict[str, str]:
    """The versions of Python, dpaudit, NumPy, SciPy and `libraries`."""
    found = {}
    for name in ("dpaudit", "numpy", "scipy", *libraries):
        with contextlib.suppress(metadata.PackageNotFoundError):  # The user's own module.
            found[name] = metadata.version(name)
    return found | {"python": platform.python_version()}


def hashes(*audited: Any) -> dict[str, str]:
    """The SHA-256 of each file, of each folder's files, and of each Python object's source.

    `file.py:name` stands for its file. Anything else, such as an array, is left out.
    """
    found = {}
    for thing in audited:
        with contextlib.suppress(OSError, TypeError, ValueError):
            if isinstance(thing, str | os.PathLike):
                name = os.fspath(thing)
                path = Path(name.rpartition(":")[0] if plugins.is_plugin(name) else name)
                for file in sorted(path.iterdir()) if name and path.is_dir() else [path]:
                    if file.is_file():
                        with file.open("rb") as opened:
                            digest = hashlib.file_digest(opened, "sha256").hexdigest()
                        found[redaction.path(str(file))] = digest
            elif callable(thing):
                code = thing if hasattr(thing, "__qualname__") else type(thing)
                source = inspect.getsource(code).encode()
                found[f"the source of {code.__qualname__}"] = hashlib.sha256(source).hexdigest()
    return found


def of_model(route: Route, command: str | None, checkpoint: Any, *others: Any) -> Provenance:
    """That of a trained model's audit. Its weights leave out files that two models may share."""
    own = hashes(checkpoint)
    files = own if isinstance(checkpoint, str | os.PathLike) else {}
    weights = {name: one for name, one in files.items() if not name.endswith(_BESIDE_WEIGHTS)}
    return Provenance(route, command, versions("torch"), own | hashes(*others), weights=weights)


def commit(script: Path) -> str | None:
    """The git commit that the script's folder is at, if it is in a repository."""

    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", "--literal-pathspecs", *words]
        return subprocess.check_output(
            command, cwd=script.parent, stderr=subprocess.DEVNULL, text=True, timeout=10
        ).strip()

    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        is_clean = git("ls-files", "--", script.name) and not git("status", "--porcelain", "-uno")
        return git("rev-parse", "HEAD") + ", with uncommitted changes" * (not is_clean)
    return None


@functools.cache
def own_hash() -> dict[str, str]:
    """One SHA-256 of all dpaudit's source, for the mechanisms and accountants that are its own."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return {"dpaudit's source": hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()}


def identity(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """A recipe without what its fingerprint covers: its files' folders, its label and its loss."""
    values = with_paths(redaction.settings(recipe), os.path.basename)
    task = {key: value for key, value in values["task"].items() if key not in ("label", "loss")}
    return values | {"task": task}


def with_paths(values: Any, change: Callable[[str], str], key: str = "") -> Any:
    """A recipe's `values`, its cases and its sweep, with `change` made to what may be a path."""
    if isinstance(values, Mapping):
        return {name: with_paths(v, change, f"{key}.{name}") for name, v in values.items()}
    if isinstance(values, list):
        return [with_paths(value, change, key) for value in values]
    return change(values) if isinstance(values, str) and key.endswith(PATH_KEYS) else values


def command(values: Mapping[str, Any], options: Mapping[str, Any] | None = None) -> str:
    """The `dpaudit run` of a recipe's `values`, as one line that needs no recipe file."""
    settings = dict(flatten(redaction.settings(values)))
    objects = {
        "task.model": "model",
        "task.data": "data",
        "task.loss": "loss",
        "adversary.name": "adversary",
        "mechanism.name": "mechanism",
    }
    passed = [name for key, name in objects.items() if settings.get(key) == FROM_PYTHON]
    if passed:
        kept = {key: value for key, value in settings.items() if value != FROM_PYTHON}
        others = [f"{name}=..." for name in passed]
        others += [f"{name}={value!r}" for name, value in (options or {}).items()]
        return f"dpaudit.run({kept!r}, {', '.join(others)})"
    words = [word for override in overrides(settings) for word in ("--set", override)]
    return shlex.join(["dpaudit", "run", *words, *flags(options or {})])


def overrides(settings: Mapping[str, Any]) -> list[str]:
    """Each setting as the KEY=VALUE that `--set` reads back."""
    found = []
    for key, value in flatten(redaction.settings(settings)):
        plain = isinstance(value, str) and _WORD.fullmatch(value)
        found.append(
            f"{key}={value if plain else json.dumps(value, ensure_ascii=False, default=str)}"
        )
    return found


def flags(settings: Mapping[str, Any]) -> list[str]:
    """Keyword arguments as the words of a command line."""
    words = []
    for key, value in settings.items():
        for one in value if isinstance(value, list) else [value]:
            words += [f"--{key.replace('_', '-')}", *[str(one)] * (one is not True)]
    return words


def call(name: str, arguments: list[Any], options: Mapping[str, Any]) -> str | None:
    """The command `dpaudit name ...`, or None if something came from Python and has no name."""
    given = [
        (k, v)
        for k, value in options.items()
        for v in (value if isinstance(value, list) else [value])
        if v is not None
    ]
    if not all(
        isinstance(v, str | int | float | os.PathLike) for v in [*arguments, *(v for _, v in given)]
    ):
        return None
    words = [word for key, value in given for word in flags({key: value})]
    return shlex.join(["dpaudit", name, *map(str, arguments), *words])
