"""The values that a crafted record can have in each column.

Numbers are rounded to the first digit of their column's range, so that they are nobody's own.
"""

import datetime
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.blackbox.searched import bounds
from dpaudit.blackbox.searched.bounds import Bound
from dpaudit.blackbox.searched.layout import DataLayout
from dpaudit.blackbox.searched.source import literal
from dpaudit.core.errors import AuditError

_MOST_CLASSES, _GRID = 10, 150
_FAR = 1000.0
_NEW_TEXT, _NEW_DATE = "a new value", "2200-01-01"


@dataclass(frozen=True)
class ColumnValues:
    """Each value is source."""

    name: str
    """For people."""
    typical: str
    low: str
    high: str
    lowest: str
    """An outlier, or the end of the domain. For a class it is `low`, so that learners still run."""
    highest: str
    zero: str
    marked: str
    """A value near `low` that nothing else would have, to be recognised in an output."""
    classes: tuple[str, ...]
    """The values, if they are few."""
    odd: Mapping[str, str]
    """Further values, by what they are."""
    grid: list[str]
    """Many ordinary values, such as the round numbers at which bins tend to end."""
    lone: list[int]
    """The rows that stand out in it."""
    is_numeric: bool


def of(
    layout: DataLayout, rows: list[list[Any]], given: Mapping[str, Bound], labels: list[str]
) -> list[ColumnValues]:
    numeric = [getattr(kind, "kind", "O") in "iuf" for kind in layout.dtypes]
    found = []
    for place, bound in enumerate(bounds.of_columns(given, layout.names, numeric)):
        values = pd.Series([row[place] for row in rows], dtype=object)
        present, name = values.dropna(), labels[place]
        if not numeric[place] and bound.values:  # On a command line, every value is text.
            known = {str(value): value for value in present}
            bound = Bound(values=tuple(known.get(str(one), one) for one in bound.values))
        if bound != Bound() and (outside := [i for i, v in present.items() if not bound.holds(v)]):
            raise AuditError(
                f"bounds: {len(outside):,} records have a value outside {bound} in {name}, the "
                f"first in row {outside[0] + 1}. The claim would not cover the data themselves."
            )
        odd = {}
        if len(present) < len(values):
            row = int(values.isna().argmax())
            odd["a missing value"] = literal(values[row]) or f"rows[{row}][{place}]"
        kind = layout.dtypes[place]
        if numeric[place] and len(finite := present[np.isfinite(present.astype(float))]):
            found.append(_of_numbers(name, finite.astype(float), kind, bound, odd))
        else:
            found.append(
                _of_classes(name, place, present if len(present) else values, kind, bound, odd)
            )
    return found


def _of_numbers(
    name: str, values: pd.Series, kind: Any, bound: Bound, odd: dict[str, str]
) -> ColumnValues:
    kind = getattr(kind, "numpy_dtype", kind)
    limits = np.finfo(kind) if kind.kind == "f" else np.iinfo(kind)
    floor, ceiling = max(bound.low, float(limits.min)), min(bound.high, float(limits.max))
    least, most, distinct = float(values.min()), float(values.max()), np.unique(values)
    size = max(abs(least), abs(most)) or 1.0
    digit = math.floor(math.log10(min(most - least or size, 1e300) / 2))
    far = min(
        _FAR * 10.0 ** min(math.ceil(math.log10(size)), 300), 1e18 if kind.kind != "f" else 1e303
    )

    def value(number: float) -> str:
        """The nearest that the column and the domain allow."""
        if bound.values:
            number = min(bound.values, key=lambda allowed: abs(allowed - number))
        if kind.kind != "f":
            return str(min(max(round(number), math.ceil(floor)), math.floor(ceiling)))
        with np.errstate(over="ignore"):
            number = float(min(max(number, floor), ceiling))
            if not floor <= float(stored := kind.type(number)) <= ceiling:
                number = float(np.nextafter(stored, kind.type(least / 2 + most / 2)))
        return repr(number)

    typical, low, high = (value(round(x, -digit)) for x in (float(values.median()), least, most))
    ends = (max(floor, -far), min(ceiling, far)) if bound == Bound() else (bound.low, bound.high)
    lowest, highest = (
        value(end if math.isfinite(end) else math.copysign(far, end)) for end in ends
    )
    lone = [int(values.idxmax()), int(values.idxmin())]
    classes: tuple[str, ...] = ()
    words = ("a low outlier", "a high outlier") if bound == Bound() else ("the least", "the most")
    odd = dict(zip(words, (lowest, highest), strict=True)) | odd
    if len(distinct) <= min(_MOST_CLASSES, len(values) / 2) and not (distinct % 1).any():
        classes = tuple(map(value, distinct))
        low, high, typical = classes[0], classes[-1], value(values.mode()[0])
        lowest, highest = low, high
        unseen = [one for one in bound.values or [most + 1] if value(one) not in classes]
        odd = {"a new label": value(unseen[0])} | odd if unseen else odd
        lone = [int((values == values.value_counts().index[-1]).idxmax())]
    margin = (most - least) / 4
    start = bound.low if math.isfinite(bound.low) else max(least - margin, min(least, 0))
    end = bound.high if math.isfinite(bound.high) else most + margin
    grid = list(classes or dict.fromkeys(map(value, bound.values or _round_numbers(start, end))))
    levels = typical, low, high, lowest, highest, value(0)
    marked = low if classes else value(float(low) + 0.0731457 * (float(high) - float(low)))
    return ColumnValues(name, *levels, marked, classes, odd, grid[:_GRID], lone, True)


def _round_numbers(start: float, end: float) -> list[float]:
    if not 1e-300 < end - start < 1e300:
        return []
    digit = math.floor(math.log10((end - start) / _GRID))
    step = next(s for n in (1, 2, 5, 10, 20) if (end - start) / (s := n * 10.0**digit) < _GRID)
    return [round(i * step, -digit) for i in range(math.ceil(start / step), int(end / step) + 1)]


def _of_classes(
    name: str, place: int, values: pd.Series, kind: Any, bound: Bound, odd: dict[str, str]
) -> ColumnValues:
    texts = values.map(repr)
    first = {text: row for row, text in reversed(list(texts.items()))}
    rows = [first[text] for text, _ in Counter(texts).most_common()]
    grid = [literal(values[row]) or f"rows[{row}][{place}]" for row in rows[: _GRID // 2]]
    if not bound.values and str(kind) != "category":  # One record may hold much more than any does.
        many = f"[row[{place}] for row in rows[:{_MOST_CLASSES * 3}]]"
        if isinstance(values.iloc[0], str) and any(" " in text for text in grid):
            grid += [f"' '.join([{text}] * 5)" for text in grid] + [f"' '.join(map(str, {many}))"]
        elif isinstance(values.iloc[0], datetime.date):
            hours = 7 if isinstance(values.iloc[0], datetime.datetime) else 24
            later = f"rows[{rows[0]}][{place}] + pd.Timedelta(hours={{}}).to_pytimedelta()"
            grid += [later.format(hours * step) for step in range(-24, 24)]
        elif (held := type(values.iloc[0])) in (list, tuple, set):
            joined = f"[item for one in {many} for item in one]"
            odd = {"very many items": f"{held.__name__}({joined} * 5)"} | odd
    rows = rows[: _MOST_CLASSES - 1] + rows[_MOST_CLASSES - 1 :][-1:]
    classes = tuple(literal(values[row]) or f"rows[{row}][{place}]" for row in rows)
    if bound.values or isinstance(kind, pd.CategoricalDtype):
        unseen = [one for one in bound.values or kind.categories if repr(one) not in first]
    elif getattr(kind, "kind", "O") == "b":
        unseen = [one for one in (False, True) if repr(one) not in first]
    elif getattr(kind, "kind", "O") == "M":
        unseen = [_NEW_DATE]
    else:
        unseen = [_NEW_TEXT] * isinstance(values.iloc[0], str)
    if unseen and (new := literal(unseen[0])):
        odd = {"a new category": new} | odd
    usual, rare = classes[0], classes[-1]
    return ColumnValues(
        name, usual, usual, rare, usual, rare, usual, usual, classes, odd, grid, rows[-1:], False
    )
