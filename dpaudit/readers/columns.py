"""A table's columns, in one form for every file format."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dpaudit.core.errors import AuditError, suggestion
from dpaudit.readers import cells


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
    def counts_rows(self) -> bool:
        """Whether this is a spreadsheet's or a data frame's index."""
        key = cells.name_key(self.name)
        if key in ("", "index", "idx", "id", "row", "no", "nr") or key.startswith("unnamed_"):
            return True
        steps = np.diff(self.numbers)
        return len(steps) >= 5 and self.numbers[0] in (0, 1) and bool(np.all(steps == 1))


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

    def column(self, name: str, option: str) -> Column:
        """The column with this name or position, which the user gave as `option`."""
        found = [c for c in self.columns if cells.name_key(c.name) == cells.name_key(name)]
        if len(found) > 1:
            raise AuditError(f"{option}: {self.source} has {len(found)} columns called {name!r}.")
        if found:
            return found[0]
        if name.isdecimal() and 1 <= int(name) <= len(self.columns):
            return self.columns[int(name) - 1]
        hint = suggestion(name, (c.name for c in self.columns))
        raise AuditError(f"{option}: {self.source} has no column {name!r}. {hint}")

    def require(self, column: Column, good: np.ndarray, expected: str) -> None:
        """Name the first row in which `column` is not `good`."""
        if not good.all():
            row = int(np.argmin(good))
            found = repr(text) if (text := column.text(row)) else "nothing"
            raise AuditError(
                f"{self.source}, row {self.lines[row]}: the column {column.name!r} holds {found}, "
                f"where {expected} is needed."
            )
