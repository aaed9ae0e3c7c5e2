"""The base of every recipe section, and its validation errors in plain words."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from dpaudit.core.errors import AuditError, suggestion


class Settings(BaseModel):
    """Immutable, strictly typed and finite. Field descriptions are what `dpaudit init` prints."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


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
