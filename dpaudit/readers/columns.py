"""A table's columns, in one form for every file format."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dpaudit.core.errors import AuditError, suggestion
from dpaudit.readers import cells


@dataclass(frozen=True)
class Format:
    """What is known of a text file, where its content cannot tell."""

    decimal: str | None = None
    header: bool | None = None
    """Whether the first row names the columns."""
    one_column: bool = False
    """Whether a single column is expected, so that `0,5` may be one number."""
    numbered: bool = False
    """Whether a first row of 0, 1, 2 and so on can only be names."""


@dataclass(frozen=True)
class Column:
    name: str
    numbers: np.ndarray
    """[rows]: each cell's value, or NaN."""
    codes: np.ndarray
    """[rows]: for a cell that is not a number, its index into `words`, and otherwise -1."""
    words: list[str]

    @classmethod
    def of(cls, name: str, values: Any, decimal: str = ".") -> "Column":
        """From an array or series of numbers, booleans, text or a mixture."""
        if values.dtype.kind in "biuf":
            numbers = np.asarray(values, dtype=np.float64)
            return cls(name, numbers, np.where(np.isnan(numbers), 0, -1).astype(np.int32), ["NaN"])
        import pandas as pd

        codes, distinct = pd.factorize(values, use_na_sentinel=False)
        texts = [text.decode() if isinstance(text, bytes) else str(text) for text in distinct]
        parsed = np.array([cells.number(text, decimal) for text in texts])
        wordy = np.isnan(parsed)
        renumbered = np.where(wordy, np.cumsum(wordy) - 1, -1).astype(np.int32)
        words = [text.strip() for text, keep in zip(texts, wordy, strict=True) if keep]
        return cls(name, parsed[codes], renumbered[codes], words)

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
        )

    def text(self, row: int) -> str:
        return self.words[self.codes[row]] if self.codes[row] >= 0 else f"{self.numbers[row]:g}"

    def mapped(self, meaning: Callable[[str], float]) -> np.ndarray:
        """The numbers, with each word replaced by its `meaning`."""
        meanings = np.array([*(meaning(cells.tidy(word)) for word in self.words), math.nan])
        return np.where(self.codes < 0, self.numbers, meanings[self.codes])

    @property
    def key(self) -> str:
        return cells.name_key(self.name)

    @property
    def is_whole(self) -> bool:
        """Whether none of its numbers has a fraction."""
        return not (np.modf(self.numbers)[0] != 0)[self.codes < 0].any()

    @property
    def is_index(self) -> bool:
        """Whether it only numbers the rows, or is a data frame's unnamed index."""
        if re.fullmatch(r"(unnamed_\d+)?", self.key) and self.is_whole:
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

    @classmethod
    def of(cls, source: object, columns: list[Column], named: bool = True) -> "Table":
        """From columns that have no lines, and may differ in length."""
        if not (rows := max((len(column.numbers) for column in columns), default=0)):
            raise AuditError(f"{source} has no rows of data.")
        return cls(str(source), columns, np.arange(1, rows + 1), named)

    @classmethod
    def joined(cls, parts: list["Table"]) -> "Table":
        """The parts' rows, without the columns that are empty. The parts are used up."""
        first, width = parts[0], len(parts[0].columns)
        columns = [Column.joined([part.columns.pop(0) for part in parts]) for _ in range(width)]
        used = [c for c in columns if (c.codes < 0).any() or any(c.words) or first.named * c.name]
        lines = np.concatenate([part.lines for part in parts])
        return cls(first.source, used, lines, first.named, first.notes)

    def column(self, name: str, option: str) -> Column:
        """The column with this name or position, which the user gave as `option`."""
        found = [c for c in self.columns if c.name == name]
        found = found or [c for c in self.columns if c.key == cells.name_key(name)]
        if len(found) > 1:
            raise AuditError(f"{option}: {self.source} has {len(found)} columns called {name!r}.")
        if found:
            return found[0]
        if name.isdecimal() and 1 <= int(name) <= len(self.columns):
            return self.columns[int(name) - 1]
        hint = suggestion(name, (c.name for c in self.columns))
        raise AuditError(f"{option}: {self.source} has no column {name!r}. {hint}")

    def require(self, column: Column, good: np.ndarray, expected: str, remedy: str = "") -> None:
        """Name the first row in which `column` is not `good`."""
        if not good.all():
            row = int(np.argmin(good))
            found = repr(text) if (text := column.text(row)) else "nothing"
            raise AuditError(
                f"{self.source}, row {self.lines[row]}: the column {column.name!r} holds {found}, "
                f"where {expected} is needed. {remedy}".strip()
            )
