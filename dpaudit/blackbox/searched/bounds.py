"""The domain that a claim covers: for each column, a range or a list of values."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dpaudit.core.errors import AuditError, suggestion

Given = str | Sequence[Any] | Mapping[Any, Any] | None
_FORM = "Write NAME=LOW:HIGH, NAME=A,B,C, or LOW:HIGH for every column of numbers"


@dataclass(frozen=True)
class Bound:
    low: float = -math.inf
    high: float = math.inf
    values: tuple[Any, ...] | None = None

    def __post_init__(self) -> None:
        if not self.low <= self.high or self.values == ():
            raise AuditError(f"bounds: {self} holds no value.")

    def __str__(self) -> str:
        if self.values is None:
            return f"{self.low:.15g}:{self.high:.15g}"
        return ",".join(map(str, self.values))

    def holds(self, value: Any) -> bool:
        if self.values is not None:
            return value in self.values
        return self == Bound() or self.low <= value <= self.high


def parse(given: Given) -> dict[str, Bound]:
    """By the name of a column, or under "" for all that are numeric and have none of their own."""
    if isinstance(given, Mapping):
        return {str(name): _bound(value) for name, value in given.items()}
    entries = [given] if isinstance(given, str) else list(given or ())
    if not all(isinstance(entry, str) for entry in entries):
        return {"": _bound(tuple(entries))}
    return {name: _bound(value) for name, _, value in (one.rpartition("=") for one in entries)}


def _bound(value: Any) -> Bound:
    if isinstance(value, str):
        value = tuple(value.split(":")) if value.count(":") == 1 else value.split(",")
    if isinstance(value, list | set | range):
        return Bound(values=tuple(sorted(value, key=str) if isinstance(value, set) else value))
    try:
        low, high = map(float, value)
    except (TypeError, ValueError):
        raise AuditError(
            f"bounds: cannot read {value!r}. {_FORM}. From Python, a range is a tuple (low, high), "
            "and values are a list."
        ) from None
    return Bound(low, high)


def of_columns(bounds: Mapping[str, Bound], names: list[str], numeric: list[bool]) -> list[Bound]:
    """Each column's, with its values as numbers if the column's are."""
    for name in filter(None, bounds):
        if name not in names:
            raise AuditError(f"bounds: the data have no column {name!r}. {suggestion(name, names)}")
    if "" in bounds and not any(numeric):
        raise AuditError(f"bounds: the data have no column of numbers. {_FORM}.")
    found = []
    for name, is_numeric in zip(names, numeric, strict=True):
        own = bounds.get(name) if name else None
        bound = own or (bounds.get("", Bound()) if is_numeric else Bound())
        if bound.values is None and own and not is_numeric:
            raise AuditError(f"bounds: the column {name!r} is not numeric. List its values: A,B,C.")
        if bound.values is not None and is_numeric:
            try:
                bound = Bound(values=tuple(map(float, bound.values)))
            except (TypeError, ValueError):
                raise AuditError(f"bounds: the column {name!r} holds numbers. {_FORM}.") from None
        found.append(bound)
    return found
