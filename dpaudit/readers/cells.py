"""Single cells of a table: numbers and names in their many spellings."""

import math
import re
import unicodedata
from collections.abc import Iterable

BLANK = frozenset({"", "nan", "#n/a", "null", "<na>"})
MISSING = BLANK | {"na", "n/a", "none", "-", "?"}
"""What stands for no value among numbers. Among words, those beyond `BLANK` may be meant."""

_GROUP_MARKS = {".": ", '\u2019\u00a0\u202f", ",": ". '\u2019\u00a0\u202f"}
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?:(?:[1-9]\d{{0,2}}(?:[{groups}]\d{{3}})+|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:e[+-]?\d+)?",
        re.ASCII,
    )
    for mark, groups in _GROUP_MARKS.items()
}
_INFINITY = re.compile(r"[+-]?(?:inf|infinity|\u221e)")


def tidy(text: str) -> str:
    """The cell without padding, invisible marks or a spreadsheet's text prefix, in lower case."""
    text = unicodedata.normalize("NFC", text).replace("\ufeff", "").replace("\u200b", "")
    return text.replace("\u00a0", " ").strip().removeprefix("'").casefold()


def name_key(name: str) -> str:
    """A column's name without its letter case and punctuation: `Is Member` is `is_member`."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).casefold()).strip("_")


def shape(text: str) -> str:
    """The cell with each run of digits as one zero: `$37` and `$5` have the same."""
    return re.sub(r"\d+", "0", text)


def number(text: str, decimal: str) -> float:
    """The cell's value under the decimal mark `decimal`, or NaN if it is not a number."""
    text = tidy(text).replace("\u2212", "-").replace("\u2013", "-")
    if _INFINITY.fullmatch(text):
        return -math.inf if text[0] == "-" else math.inf
    if not _NUMBER[decimal].fullmatch(text):
        return math.nan
    return float(re.sub(f"[{_GROUP_MARKS[decimal]}]", "", text).replace(",", "."))


def is_number(text: str) -> bool:
    return any(not math.isnan(number(text, mark)) for mark in ".,")


def decimal_mark(texts: Iterable[str]) -> str | None:
    """The mark that the cells prove, by the count of those that only one of them can read."""
    lead = 0
    for text in texts:
        lead += math.isnan(number(text, ",")) - math.isnan(number(text, "."))
    return None if lead == 0 else "." if lead > 0 else ","
