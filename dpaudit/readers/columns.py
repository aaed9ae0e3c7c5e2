"""A table's columns, in one form for every file format."""

import math
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from dpaudit.core.errors import AuditError, clipped, listed, suggestion
from dpaudit.readers import cells

_LONGEST_NAME = 50


@dataclass(frozen=True)
class Format:
    """What is known of a table's file, where its content cannot tell, and how a user says so."""

    decimal: str | None = None
    header: bool | None = None
    """Whether the first row names the columns."""
    sheet: str | None = None
    """A workbook's sheet, by its name or its number from 1."""
    in_recipe: bool = False
    """Whether the user's settings are a recipe's keys, and not a command's flags."""
    one_column: bool = False
    """Whether a single column is expected, so that `0,5` may be one number."""
    numbered: bool = False
    """Whether a first row of 0, 1, 2 and so on can only be names."""

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise AuditError("decimal: should be '.' or ','.")

    def option(self, name: str) -> str:
        return f"task.{name}" if self.in_recipe else f"--{name}"

    def dropping(self, name: str) -> str:
        return f"task.drop = [{name!r}]" if self.in_recipe else f"--drop {shlex.quote(name)}"

    @property
    def ask_header(self) -> str:
        ways = "task.header = true or false" if self.in_recipe else "--header or --no-header"
        return f"Say whether the file has one with {ways}."

    @property
    def ask_decimal(self) -> str:
        return f"Name the decimal mark with {self.option('decimal')}."


@dataclass(frozen=True)
class Column:
    name: str
    numbers: np.ndarray
    """[rows]: each cell's value, or NaN."""
    codes: np.ndarray
    """[rows]: for a cell that is not a number, its index into `words`, and otherwise -1."""
    words: list[str]
    leaf: str | None = None
    """The last key, if the name is a path into nested JSON."""
    is_truth: bool = False
    """Whether its numbers were written as true and false."""

    @classmethod
    def of(cls, name: str, values: Any, decimal: str = ".") -> "Column":
        """From an array or series of numbers, booleans, text or a mixture."""
        if values.dtype.kind in "biuf":
            numbers = np.asarray(values, dtype=np.float64)
            return cls(
                name,
                numbers,
                np.where(np.isnan(numbers), 0, -1).astype(np.int32),
                ["NaN"],
                None,
                values.dtype.kind == "b",
            )
        import pandas as pd

        codes, distinct = pd.factorize(values, use_na_sentinel=False)
        texts = [text.decode() if isinstance(text, bytes) else str(text) for text in distinct]
        parsed = np.array([cells.number(text, decimal) for text in texts])
        wordy = np.isnan(parsed)
        renumbered = np.where(wordy, np.cumsum(wordy) - 1, -1).astype(np.int32)
        words = [text.strip() for text, keep in zip(texts, wordy, strict=True) if keep]
        return cls(name, parsed[codes], renumbered[codes], words)

    @classmethod
    def of_cells(cls, name: str, values: Any) -> "Column":
        """From a list or series of Python's values, in which None is an empty cell."""
        import pandas as pd

        if isinstance(values, pd.Series) and values.dtype.kind in "biuf":
            return cls.of(name, values.to_numpy(float, na_value=np.nan))
        if set(map(type, values)) <= {bool, float}:
            return cls.of(name, np.array(values))
        texts = ["" if value is None or value is pd.NA else str(value) for value in values]
        return cls.of(name, np.array(texts, dtype=object))

    @classmethod
    def joined(cls, parts: list["Column"]) -> "Column":
        offsets = np.cumsum([0, *(len(part.words) for part in parts)]).tolist()
        codes = [
            np.where(p.codes < 0, -1, p.codes + o) for p, o in zip(parts, offsets, strict=False)
        ]
        return cls(
            parts[0].name,
            np.concatenate([part.numbers for part in parts]),
            np.concatenate(codes),
            [word for part in parts for word in part.words],
            parts[0].leaf,
            all(part.is_truth for part in parts),
        )

    def text(self, row: int) -> str:
        return self.words[self.codes[row]] if self.codes[row] >= 0 else f"{self.numbers[row]:g}"

    def mapped(self, meaning: Callable[[str], float]) -> np.ndarray:
        """The numbers, with each word replaced by its `meaning`."""
        meanings = np.array([*(meaning(cells.tidy(word)) for word in self.words), math.nan])
        return np.where(self.codes < 0, self.numbers, meanings[self.codes])

    def until_blank(self) -> "Column":
        """Without the empty cells at its end, which the shorter of two columns has."""
        blank = (self.mapped(lambda word: float(word in cells.BLANK)) == 1) & (self.codes >= 0)
        end = np.flatnonzero(~blank).max(initial=-1) + 1
        return replace(self, numbers=self.numbers[:end], codes=self.codes[:end])

    @property
    def key(self) -> str:
        return cells.name_key(self.leaf or self.name)

    @property
    def counts(self) -> np.ndarray:
        """How often each of its different values occurs."""
        words = np.array([hash(cells.tidy(word)) for word in self.words], dtype=np.int64)
        parts = self.numbers[self.codes < 0], words[self.codes[self.codes >= 0]]
        return np.concatenate([np.unique(part, return_counts=True)[1] for part in parts])

    @property
    def is_unnamed(self) -> bool:
        return bool(re.fullmatch(r"(unnamed_\d+)?", self.key))

    @property
    def is_whole(self) -> bool:
        """Whether none of its numbers has a fraction."""
        return not (np.modf(self.numbers)[0] != 0)[self.codes < 0].any()

    @property
    def is_index(self) -> bool:
        """Whether it only numbers the rows, or is a data frame's unnamed index."""
        if self.is_unnamed and self.is_whole:
            return len(np.unique(self.numbers + 0.0, equal_nan=False)) > len(self.numbers) / 4
        head = self.numbers[:6].tolist()
        counts = head in ([0, 1, 2, 3, 4, 5], [1, 2, 3, 4, 5, 6])
        return counts and bool(np.all(np.diff(self.numbers) == 1))


@dataclass(frozen=True)
class Table:
    source: str
    columns: list[Column]
    lines: np.ndarray
    """[rows]: where each row is in the file, counted from 1."""
    named: bool = True
    """Whether the file names its columns. If not, they are called 1, 2 and so on."""
    notes: list[str] = field(default_factory=list)
    """What was skipped on the way."""
    subject: str = ""
    """What the file says that its numbers are, such as "loss"."""
    sure_names: frozenset[str] = frozenset()
    """The names that are known to be no part of a title or of a row of data."""

    @classmethod
    def of(cls, source: object, columns: list[Column], named: bool = True) -> "Table":
        """From columns that have no lines, and may differ in length."""
        if not (rows := max((len(column.numbers) for column in columns), default=0)):
            raise AuditError(f"{source} has no rows of data.")
        return cls(str(source), columns, np.arange(1, rows + 1), named)

    @classmethod
    def of_frame(cls, source: object, frame: Any) -> "Table":
        return cls.of(source, [Column.of_cells(str(name), one) for name, one in frame.items()])

    @classmethod
    def joined(cls, parts: list["Table"]) -> "Table":
        """The parts' rows, without the columns that are empty. The parts are used up."""
        first, width = parts[0], len(parts[0].columns)
        columns = [Column.joined([part.columns.pop(0) for part in parts]) for _ in range(width)]
        used = [c for c in columns if (c.codes < 0).any() or any(c.words) or first.named * c.name]
        lines = np.concatenate([part.lines for part in parts])
        return cls(first.source, used, lines, first.named, first.notes)

    def called(self, name: str) -> list[Column]:
        """The columns with this name or, failing that, with another spelling of it."""
        key, exact = cells.name_key(name), [c for c in self.columns if c.name == name]
        return exact or [c for c in self.columns if key in (c.key, cells.name_key(c.name))]

    def column(self, name: str, option: str) -> Column:
        """The column with this name or position, which the user gave as `option`."""
        if len(found := self.called(name)) > 1:
            raise AuditError(
                f"{option}: {self.source} has {len(found)} columns called {name!r}. Choose from "
                f"{listed(map(self.quoted, found))}."
            )
        if found:
            return found[0]
        if name.isdecimal() and 1 <= int(name) <= len(self.columns):
            return self.columns[int(name) - 1]
        hint = suggestion(name, (c.name for c in self.columns))
        raise AuditError(f"{option}: {self.source} has no column {name!r}. {hint}")

    @cached_property
    def _places(self) -> dict[int, int]:
        return {id(column): place for place, column in enumerate(self.columns, 1)}

    @cached_property
    def _uses(self) -> Counter[str]:
        return Counter(column.name for column in self.columns)

    def handle(self, column: Column) -> str:
        """What a user can type to name the column: its name if that will do, or its number."""
        will_do = 0 < len(column.name) <= _LONGEST_NAME and self._uses[column.name] == 1
        return column.name if will_do else str(self._places[id(column)])

    def quoted(self, column: Column) -> str:
        """The column, for an error."""
        if (handle := self.handle(column)) == column.name:
            return repr(handle) if self.named else handle
        return f"{handle} ({clipped(column.name, 30)!r})"

    def vouched(self, columns: Iterable[Column]) -> "Table":
        """The table, with the names of `columns` known to be names."""
        return replace(self, sure_names=frozenset(c.name for c in columns if self.named))

    def stored(self, column: Column) -> str:
        """The column, for a stored result: by its number, if its name might be a user's cell."""
        if column.name in self.sure_names and self.handle(column) == column.name:
            return repr(column.name)
        return f"column {self._places[id(column)] if self.named else column.name}"

    @property
    def lengths(self) -> str:
        return listed(f"{self.quoted(column)} {len(column.codes):,}" for column in self.columns)

    def require(self, column: Column, good: np.ndarray, expected: str, remedy: str = "") -> None:
        """Name the first row in which `column` is not `good`."""
        if not good.all():
            row = int(np.argmin(good))
            found = clipped(repr(text)) if (text := column.text(row)) else "nothing"
            raise AuditError(
                f"{self.source}, row {self.lines[row]}: the column {self.quoted(column)} holds "
                f"{found}, where {expected} is needed. {remedy}".strip()
            )

    def categories(self, column: Column, what: str, remedy: str) -> tuple[np.ndarray, list[str]]:
        """Each row's index into the sorted values: numbers first, then words in lower case."""
        words = {cells.tidy(word) for word in column.words}
        are_gaps = words <= cells.MISSING and (column.codes < 0).any()
        words -= cells.MISSING if are_gaps else cells.BLANK
        numbers = np.unique(column.numbers[np.isfinite(column.numbers)])
        order = {word: len(numbers) + i for i, word in enumerate(sorted(words))}
        codes = column.mapped(lambda word: order.get(word, np.nan))
        self.require(column, np.isfinite(codes), what, remedy)
        codes[column.codes < 0] = np.searchsorted(numbers, codes[column.codes < 0])
        used, codes = np.unique(codes.astype(int), return_inverse=True)
        names = [*(f"{number:g}" for number in numbers), *order]
        return codes, [names[i] for i in used]
