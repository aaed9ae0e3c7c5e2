"""Columns of percentages, prices, measures, dates and times, as numbers.

A column is read only if all its cells are written in one way, which has one meaning.
"""

import contextlib
import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime

import numpy as np
from dateutil import parser

from dpaudit.core.errors import AuditError
from dpaudit.readers import cells
from dpaudit.readers.columns import Column, Format, Table

_CURRENCY = (
    r"[a-z]{0,3}[$\u00a2-\u00a5\u0e3f\u20a0-\u20c0\uffe5]|(?:usd|eur|gbp|jpy|cny|rmb|chf|cad|aud|nzd"
    r"|inr|brl|mxn|sek|nok|dkk|pln|czk|huf|rub|krw|zar|hkd|sgd|aed|rs|rp|rm|kr|fr)\.?|%"
)
_AMOUNT = re.compile(
    rf"(?P<sign>[+(-]?)\s*(?P<before>{_CURRENCY})?\s*"
    r"(?P<number>[+-]?[.,]?\d(?:[\d.,'\u2019\s]*\d)?(?:e[+-]?\d+)?)"
    r"\s*(?P<after>[^\d\s.,+()-][^\d()]{0,15}?[23]?)?(?P<end>\)?)"
)
_CODE = re.compile(rf"(?!(?:{_CURRENCY})\W*\d)[^\W\d_][\w -]*")
_MONTH = re.compile(
    r"\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
    r"(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\b"
)
_CLOCK = re.compile(r"(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?\s*(?:([ap])\.?m\.?)?$")
_IN_DIGITS = re.compile(r"\d+\W+\d+\W+\d|\d\d?\W\d{4}$")
_DAY = 86_400
_MOST_SPACED_CODES = 99


def read(table: Table, column: Column, form: Format) -> tuple[np.ndarray, str] | None:
    """The column's numbers, with NaN for a missing one, and what they were written as."""
    words = sorted({cells.tidy(word) for word in column.words} - cells.MISSING)
    is_bare = (column.codes < 0) & (column.numbers != 0)  # Beside 24%, is 0.5 a half?
    if not words or is_bare.any() or not all(re.search(r"\d", word) for word in words):
        return None
    where = f"{table.source}: in the column {table.quoted(column)},"
    if readings := _dates(words):
        kind, remedy = "dates", "could have its day or its month first. Write dates as YYYY-MM-DD."
    elif readings := _times(words):
        kind, remedy = "times", ""
    elif readings := _amounts(words, form.decimal or ".,"):
        kind = "amounts"
        remedy = f"could have a decimal or a thousands mark. {form.ask_decimal}"
    else:
        return None
    for word, *values in zip(words, *readings, strict=True):
        if len(set(values)) > 1:
            raise AuditError(f"{where} {word!r} {remedy}")
    known = dict(zip(words, readings[0], strict=True))
    return column.mapped(lambda word: known.get(word, math.nan)), kind


def look_numeric(words: Sequence[str]) -> bool:
    """Whether most hold digits, and are no codes such as `B12` or, in tens at most, `ward 7`."""

    def is_code(word: str) -> bool:
        is_phrase = " " in word and len(words) > _MOST_SPACED_CODES
        return bool(_CODE.fullmatch(word)) and not (is_phrase or _MONTH.search(word))

    return 2 * sum(any(map(str.isdigit, word)) and not is_code(word) for word in words) > len(words)


def _amounts(words: list[str], marks: str) -> list[list[float]]:
    """The values under each decimal mark that reads them all. A percentage is a fraction."""
    parts, units = [], set()
    for word in words:
        found = _AMOUNT.fullmatch(word.replace("\u2212", "-"))
        if not found or (found["sign"] == "(") != bool(found["end"]):
            return []
        after = (found["after"] or "").strip()
        units.add((found["before"] or "") + (after.removesuffix("s") if len(after) > 3 else after))
        parts.append((-1 if found["sign"] in ("-", "(") else 1, found["number"]))
    if len(units) > 1:
        return []
    whole = 100 if units == {"%"} else 1
    readings = [[sign * cells.number(text, mark) / whole for sign, text in parts] for mark in marks]
    return [values for values in readings if np.isfinite(values).all()]


def _times(words: list[str]) -> list[list[float]]:
    """Times of day or durations, which all have two parts or all three, in seconds."""
    clocks = [found for word in words if (found := _CLOCK.match(word))]
    if len(clocks) < len(words) or len({(not c[3], not c[4]) for c in clocks}) > 1:
        return []
    return [[_seconds(clock) for clock in clocks]]


def _seconds(clock: re.Match[str]) -> float:
    hours = int(clock[1]) % 12 + 12 * (clock[4] == "p") if clock[4] else int(clock[1])
    return 3600 * hours + 60 * int(clock[2]) + float(clock[3] or 0)


def _dates(words: list[str]) -> list[list[float]]:
    """The days since 1970, under each order of day and month that reads them all."""
    with contextlib.suppress(ValueError):
        return [[_days(datetime.fromisoformat(word.upper())) for word in words]]
    readings = []
    for first in ("month", "day"):
        with contextlib.suppress(ValueError, OverflowError):
            readings.append([_date(word, first) for word in words])
    return readings


def _date(word: str, first: str) -> float:
    """The parser would guess a century, and swap a day and a month that do not fit."""
    lead = re.match(r"(\d\d?)\W+\d\d?\W", word)
    moment = parser.parse(word, default=datetime.min, dayfirst=bool(lead) and first == "day")
    is_whole = f"{moment.year:04}" in word and (_MONTH.search(word) or _IN_DIGITS.match(word))
    if not is_whole or (lead and int(lead[1]) != getattr(moment, first)):
        raise ValueError(word)
    return _days(moment)


def _days(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / _DAY
