"""A reading of every record in a table: a digest of each, and which ones are rare or extreme."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from dpaudit.tracing.watch.state import as_array, digest, number

_MOST_LABELS, _RAREST = 1000, 3


@dataclass
class Census:
    digests: np.ndarray | None = None
    first_cells: np.ndarray | None = None
    rare: list[int] = field(default_factory=list)
    is_distinctive: bool = False

    def add(self, column: np.ndarray) -> None:
        """Take in one more column [records, ...]."""
        flat = column.reshape(len(column), -1)
        self.is_distinctive |= len(np.unique(flat[0])) >= 8 and flat.dtype.kind == "f"
        sizes = np.linalg.norm(flat, axis=1) if flat.shape[1] > 1 else flat[:, 0].astype(float)
        self._add(row_digests(flat), sizes)

    def _add(self, cells: np.ndarray, sizes: np.ndarray) -> None:
        if self.digests is None:
            self.digests, self.first_cells = cells.copy(), cells
        else:
            self.digests = self.digests * 31 + cells
        _, first, counts = np.unique(cells, return_index=True, return_counts=True)
        if len(first) <= min(_MOST_LABELS, len(cells) / 2):
            self.rare[:0] = first[np.argsort(counts, kind="stable")[:_RAREST]].tolist()
        else:
            self.rare += [int(np.argmax(sizes)), int(np.argmin(sizes))]

    def read(self, item: Callable[[int], Any], size: int, seconds: float) -> None:
        """Take in a data set's records one by one. Out of time, it keeps only the rare ones."""
        deadline, rows = time.monotonic() + seconds, []
        for index in range(size):
            parts = list(_parts(item(index)))
            rows.append([(number(digest(part)), _size(part)) for part in parts])
            self.is_distinctive |= index == 0 and any(
                part.dtype.kind == "f" and len(np.unique(part)) >= 8 for part in parts
            )
            if time.monotonic() > deadline:
                break
        for column in zip(*rows, strict=False):
            self._add(*map(np.array, zip(*column, strict=True)))
        if len(rows) < size:
            self.digests = self.first_cells = None


def row_digests(column: Sequence[Any] | np.ndarray) -> np.ndarray:
    return np.array([number(digest(row)) for row in column], np.int64)


def _size(part: np.ndarray) -> float:
    return float(np.linalg.norm(part.astype(float))) if part.dtype.kind in "biuf" else part.nbytes


def _parts(item: Any) -> Iterator[np.ndarray]:
    if isinstance(item, Mapping):
        item = tuple(item.values())
    is_flat = isinstance(item, list) and all(isinstance(part, int | float) for part in item)
    if isinstance(item, tuple | list) and not is_flat:
        for part in item:
            yield from _parts(part)
    elif (
        array := as_array(item) if isinstance(item, Tensor) else np.asarray(item)
    ).dtype != object:
        yield array
