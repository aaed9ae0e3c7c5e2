"""A reading of every record in a table: a digest of each, and which ones are rare or extreme."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from dpaudit.tracing.watch.state import as_array, digest, number

_MOST_LABELS, _RAREST = 1000, 3
Rare = tuple[int, np.ndarray | None]
"""A record, and those beside which it stands out: the shorter ones, or those of other labels."""


@dataclass
class Census:
    digests: np.ndarray | None = None
    first_cells: np.ndarray | None = None
    rare: list[Rare] = field(default_factory=list)
    is_distinctive: bool = False
    columns: set[bytes] = field(default_factory=set)

    @property
    def is_of_labels(self) -> bool:
        """Whether it has seen just one column of few values, and so not the whole records."""
        if self.digests is None or len(self.columns) > 1 or self.is_distinctive:
            return False
        return len(np.unique(self.digests)) <= len(self.digests) / 10

    def add(self, column: np.ndarray) -> None:
        """Take in one more column [records, ...]."""
        flat = column.reshape(len(column), -1)
        self.is_distinctive |= len(np.unique(flat[0])) >= 8 and flat.dtype.kind == "f"
        sizes = np.linalg.norm(flat, axis=1) if flat.shape[1] > 1 else flat[:, 0].astype(float)
        self._add(row_digests(flat), sizes)
        if flat.dtype.kind in "iu" and flat.shape[1] > 1:  # Tokens, whose last is often padding.
            self._add_lengths((flat != np.median(flat[:, -1])).sum(1))

    def _add_lengths(self, lengths: np.ndarray) -> None:
        if np.ptp(lengths):
            is_short = lengths <= min(np.median(lengths), lengths.max() - 1)
            self.rare.insert(0, (int(lengths.argmax()), np.flatnonzero(is_short)))

    def _add(self, cells: np.ndarray, sizes: np.ndarray) -> None:
        if self.digests is None:
            self.digests, self.first_cells = cells.copy(), cells
        else:
            self.digests = self.digests * 31 + cells
        _, first, counts = np.unique(cells, return_index=True, return_counts=True)
        self.columns |= {digest(cells)} if len(first) > 1 else set()
        if len(first) <= min(_MOST_LABELS, len(cells) / 2):
            rarest = first[np.argsort(counts, kind="stable")[:_RAREST]].tolist()
            self.rare[:0] = [(row, np.flatnonzero(cells != cells[row])) for row in rarest]
        else:
            self.rare += [(int(np.argmax(sizes)), None), (int(np.argmin(sizes)), None)]

    def read(self, item: Callable[[int], Any], size: int, seconds: float) -> None:
        """Take in a data set's records one by one. Out of time, it keeps only the rare ones."""
        deadline, rows, lengths = time.monotonic() + seconds, [], []
        for index in range(size):
            parts = list(parts_of(item(index)))
            rows.append([(number(digest(part)), _size(part)) for part in parts])
            lengths.append(
                sum(part.size if part.dtype.kind != "U" else part.nbytes for part in parts)
            )
            self.is_distinctive |= index == 0 and any(
                part.dtype.kind == "f" and len(np.unique(part)) >= 8 for part in parts
            )
            if time.monotonic() > deadline:
                break
        for column in zip(*rows, strict=False):
            self._add(*map(np.array, zip(*column, strict=True)))
        self._add_lengths(np.array(lengths))
        if len(rows) < size:
            self.digests = self.first_cells = None


def row_digests(column: Sequence[Any] | np.ndarray) -> np.ndarray:
    return np.array([number(digest(row)) for row in column], np.int64)


def _size(part: np.ndarray) -> float:
    return float(np.linalg.norm(part.astype(float))) if part.dtype.kind in "biuf" else part.nbytes


def parts_of(item: Any) -> Iterator[np.ndarray]:
    if isinstance(item, Mapping):
        item = tuple(item.values())
    is_flat = isinstance(item, list) and all(isinstance(part, int | float) for part in item)
    if isinstance(item, tuple | list) and not is_flat:
        for part in item:
            yield from parts_of(part)
    elif (
        array := as_array(item) if isinstance(item, Tensor) else np.asarray(item)
    ).dtype != object:
        yield array
