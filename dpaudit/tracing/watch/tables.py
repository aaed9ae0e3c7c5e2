"""The tables that batches are taken from: which is which, and a census of each."""

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset

from dpaudit.tracing.ledger import Key, SampledTable
from dpaudit.tracing.watch import labels
from dpaudit.tracing.watch.census import Census, Rare, parts_of
from dpaudit.tracing.watch.seen import SeenBatch, SeenTable
from dpaudit.tracing.watch.state import WatchState, as_array, digest, number
from dpaudit.tracing.watch.whole_tables import WholeTables

_MOST_TABLES = 2000
_CENSUS_SECONDS, _WHOLE_CENSUS_SECONDS = 3.0, 600.0


class Tables:
    def __init__(self, state: WatchState) -> None:
        self.state, self.spec, self.ledger = state, state.spec, state.ledger
        self.whole_tables = WholeTables(state)
        self.datasets: dict[Any, tuple[Any, SeenTable]] = {}
        self.unpicked: dict[Key, tuple[SeenBatch, SeenTable]] = {}
        """Those whose records are fetched one by one, each with the batch that led to it."""
        self.fetched_from: dict[Key, SeenTable] = {}
        """Those of them that are data sets."""
        self.verified: SeenBatch | None = None
        self.roots: dict[int, tuple[Any, object]] = {}
        self.rare: dict[int, list[Rare]] = {}
        self.fetch: Callable[[Any, int], Any] = lambda dataset, row: dataset[row]

    def of(self, source: Any, batch: SeenBatch) -> SeenTable:
        if isinstance(source, Tensor):
            known = _tables_of(source)
            key: Any = source.storage_offset(), source.shape
        else:
            known, key = self.datasets, id(source)
        if (key := (key, digest(batch.pool))) not in known:
            root, members = _root(source)
            members = members if batch.pool is None else members[batch.pool]
            held = None if isinstance(source, Tensor) else source  # So that its id stays its own.
            name = self.roots.setdefault(id(root), (root, batch.key))[1]
            known[key] = (
                held,
                SeenTable(
                    batch.key,
                    SampledTable(len(members), name, members),
                    self.state.line(),
                    batch.pool,
                ),
            )
            if len(self.ledger.tables) < _MOST_TABLES:
                self.ledger.tables[batch.key] = known[key][1].table
        return known[key][1]

    def count(self, source: Any, records: SeenTable) -> None:
        """Add a column, or a whole data set, to the census of its records."""
        mark: Any = id(source)
        if isinstance(source, Tensor):  # A copy that JAX is given shares its array's tables.
            mark = id(_tables_of(source)), source.storage_offset()
        is_whole = len(source) == records.table.size or records.pool is not None
        if mark in records.columns or len(records.columns) > 16 or not is_whole:
            return
        records.columns.add(mark)
        census, table = records.census, records.table
        if whole := self.fetched_from.get((records.name[0], -table.size)):  # This is a column.
            records.census, records.columns = whole.census, whole.columns
        elif isinstance(source, Tensor) or type(source) is TensorDataset:
            for column in getattr(source, "tensors", [source]):
                values = as_array(column)
                census.add(values if records.pool is None else values[records.pool])
        else:
            self._read(
                source if records.pool is None else Subset(source, records.pool.tolist()), census
            )
        self.whole_tables.sampled(_whole(source))
        _describe(table, records)
        file = self.state.file(f"rare-{digest(records.name).hex()}", self.spec.reference)
        if self.spec.reference is None:
            file.write_bytes(pickle.dumps(records.census.rare))
        self.rare[table.size] = [
            (row, unlike if unlike is None else unlike[unlike < table.size])
            for row, unlike in (pickle.loads(file.read_bytes()) if file.exists() else [])
            if row < table.size  # The reference may have had more records.
        ]

    def _read(self, dataset: Any, census: Census) -> None:
        """Reading a data set can be slow, so only the runs that need it do."""
        if self.spec.reference is None or self.spec.change not in (None, "trained"):
            is_needed = self.ledger.marked or self.state.is_rank
            seconds = _WHOLE_CENSUS_SECONDS if is_needed else _CENSUS_SECONDS
            census.read(lambda row: self.fetch(dataset, row), len(dataset), seconds)

    def verify(self, source: Any, row: int, records: SeenTable) -> None:
        """Forget a census that no longer fits, as after a shuffle in place."""
        if (cells := records.census.first_cells) is None or records.pool is not None:
            return
        record = self.fetch(source, row) if isinstance(source, Dataset) else source[row]
        if row >= len(cells) or number(digest(next(parts_of(record), None))) != cells[row]:
            for table in self.ledger.tables.values():
                if table.first_cells is cells:
                    table.digests = table.first_cells = None
            records.census.digests = records.census.first_cells = None

    def may_be_unread(self, source: Any, batch: SeenBatch) -> bool:
        """Whether it has a row for each record, and has not yet been seen for this batch."""
        if batch is self.verified:
            return False
        if isinstance(source, Tensor):
            return source.shape[:1] == (batch.population,) and source.dtype != torch.bool
        is_sized = isinstance(source, list | tuple | Dataset) and hasattr(source, "__len__")
        return is_sized and len(source) == batch.population

    def count_unpicked(self, source: Any, row: int, batch: SeenBatch) -> None:
        """Take or verify the census of a table from which one record of a batch is fetched."""
        first, records = self.unpicked.get(name := _unpicked_name(batch), (None, None))
        if first is not batch and not isinstance(source, Dataset) and _is_number(source[row]):
            return  # It may be the draw's own.
        if records is None:
            records = SeenTable(name, SampledTable(batch.population, name), "")
            self.unpicked[name] = batch, records
        elif first is not batch:
            self.verified = batch
            self.verify(source, row, records)
            return
        self.count(source, records)
        if isinstance(source, Dataset):
            self.fetched_from[name] = records

    def stand_in(self, batch: SeenBatch) -> SeenTable:
        """The table of a batch whose rows were not seen to be picked."""
        name = _unpicked_name(batch)
        table = self.ledger.tables.setdefault(name, SampledTable(batch.population, name))
        if name in self.unpicked and not table.width:
            _describe(table, self.unpicked[name][1])
        return SeenTable(name, table, "")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", 1) == 0


def _unpicked_name(batch: SeenBatch) -> Key:
    return batch.key[0], -batch.population


def _describe(table: SampledTable, records: SeenTable) -> None:
    census, table.width = records.census, len(records.columns)
    table.digests = None if census.is_of_labels else census.digests
    table.first_cells = census.first_cells
    table.is_distinctive, table.columns = census.is_distinctive, census.columns


def _tables_of(tensor: Tensor) -> dict[Any, Any]:
    note = labels.note_of(tensor)
    note.tables = {} if note.tables is None else note.tables
    return note.tables


def _whole(source: Any) -> Any:
    return _whole(source.dataset) if isinstance(source, Subset) else source


def _root(source: Any) -> tuple[Any, np.ndarray]:
    """What a table is a part of, and its rows there."""
    if isinstance(source, Subset):
        root, members = _root(source.dataset)
        with_indices = source.indices
        indices = as_array(with_indices) if isinstance(with_indices, Tensor) else with_indices
        return root, members[np.asarray(indices, int)]
    first = source.tensors[0] if type(source) is TensorDataset else source
    if isinstance(first, Tensor) and first.stride(0) and first.is_contiguous():
        return labels.note_of(first), first.storage_offset() // first.stride(0) + np.arange(
            len(first)
        )
    return source, np.arange(len(source))
