"""The base of every recipe section, and its validation errors in plain words."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from dpaudit.core.errors import AuditError, suggestion


class Settings(BaseModel):
    """A section of a recipe: immutable, strictly typed and finite.

    Its fields' descriptions are what `dpaudit init` prints.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True
    )


S = TypeVar("S", bound=Settings)


def parse(kind: type[S], values: Mapping[str, Any], section: str = "") -> S:
    """Validate `values`, or raise an `AuditError` that names the first bad key."""
    prefix = f"{section}." if section else ""
    for key in values:
        if key not in kind.model_fields:
            known = [prefix + name for name in kind.model_fields]
            raise AuditError(f"{prefix}{key}: unknown key. {suggestion(f'{prefix}{key}', known)}")
    try:
        return kind.model_validate(dict(values))
    except ValidationError as error:
        first = error.errors()[0]
        if not first["loc"]:  # A rule across keys, whose message starts with the key to blame.
            raise AuditError(prefix + first["msg"].removeprefix("Value error, ")) from None
        problem = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
        given = "" if first["type"] == "missing" else f" (got {first['input']!r})"
        raise AuditError(f"{prefix}{first['loc'][0]}: {problem}{given}.") from None


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested tables as dotted keys, with NumPy's and Python's other types as TOML's.

    A case's name is quoted if it must be, and a case that overrides nothing is kept.
    """
    for key, value in values.items():
        if isinstance(value, Mapping):
            if prefix == "cases." and not re.fullmatch(r"\w([\w ,()-]*[\w)])?", str(key)):
                key = json.dumps(str(key), ensure_ascii=False)
            if not value and (prefix == "cases." or f"{prefix}{key}".startswith("cases.")):
                yield f"{prefix}{key}" if prefix.count(".") < 2 else prefix[:-1], {}
            yield from flatten(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", _plain(value)


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
