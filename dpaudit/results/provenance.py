"""How to get an audit again: its command, and the libraries that it ran on."""

import json
import os
import platform
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

from dpaudit.core.settings import flatten
from dpaudit.tasks.settings import FROM_PYTHON

_WORD = re.compile(r"(?!(true|false|nan|inf|infinity)$)[a-z][\w./:-]*", re.IGNORECASE)


@dataclass(frozen=True)
class Provenance:
    """The fields of a result that say how it was made."""

    kind: str
    command: str | None
    versions: dict[str, str]
    recipe: dict[str, Any] | None = None
    swept: dict[str, Any] = field(default_factory=dict)


def versions(*libraries: str) -> dict[str, str]:
    """The versions of Python, dpaudit, NumPy, SciPy and `libraries`."""
    found = {name: metadata.version(name) for name in ("dpaudit", "numpy", "scipy", *libraries)}
    return found | {"python": platform.python_version()}


def command(values: Mapping[str, Any]) -> str:
    """The `dpaudit run` of a recipe's `values`, as one line that needs no recipe file."""
    settings = dict(flatten(values))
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
        return f"dpaudit.run({kept!r}, {', '.join(f'{name}=...' for name in passed)})"
    words = ["dpaudit", "run"]
    for key, value in settings.items():
        plain = isinstance(value, str) and _WORD.fullmatch(value)
        words += ["--set", f"{key}={value if plain else json.dumps(value, ensure_ascii=False)}"]
    return shlex.join(words)


def flags(settings: Mapping[str, Any]) -> list[str]:
    """Keyword arguments as the words of a command line."""
    words = []
    for key, value in settings.items():
        words.append(f"--{key.replace('_', '-')}")
        if value is not True:
            words.append(str(value))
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
