"""Data loaders: each batch's rows, and the same random transforms in every paired run."""

import collections
import os
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, dataloader
from torch.utils.data._utils import fetch

from dpaudit.tracing.watch import labels
from dpaudit.tracing.watch.batches import Batches
from dpaudit.tracing.watch.linear import Linear
from dpaudit.tracing.watch.seen import SeenBatch
from dpaudit.tracing.watch.state import WatchState, around, as_array, digest

_QUEUE = "_dpaudit_batches"


class Loaders:
    def __init__(self, state: WatchState, batches: Batches, linear: Linear) -> None:
        self.state, self.batches, self.linear = state, batches, linear
        self.draws: dict[type, bool] = {}
        """For each kind of data set, whether reading a record draws random numbers."""
        batches.tables.fetch = self._record

    def watch(self) -> None:
        around(dataloader._BaseDataLoaderIter, "_next_index", self._next_index)
        around(dataloader._BaseDataLoaderIter, "__next__", self._next)
        if not self.state.spec.real:
            around(DataLoader, "_get_iterator", _in_this_process)
        around(fetch._MapDatasetFetcher, "fetch", self._fetch)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self.state, "is_busy", True))

    def _next_index(self, draw: Callable[..., Any], iterator: Any) -> Any:
        state, dataset = self.state, iterator._dataset
        depth, state.fetches = state.fetches, 0
        try:
            index = draw(iterator)
        finally:
            state.fetches = depth
        if state.is_busy:
            return index
        queue = vars(iterator).setdefault(_QUEUE, collections.deque())
        with state.busy():
            rows = np.asarray(as_array(index) if isinstance(index, Tensor) else index)
            is_rows = rows.dtype.kind in "iu" or not rows.size
            if isinstance(dataset, IterableDataset) or not is_rows:
                queue.append(None)
                return index
            rows = rows.reshape(-1).astype(np.int64) % max(1, len(dataset))
            drawn = self.batches.draw_behind(rows, len(dataset)) if np.ndim(index) else None
            if state.has_units and not drawn:  # What is picked within a user's data is no batch.
                queue.append(None)
                return index
            batch, chosen = self.batches.picked(dataset, rows, drawn)
        queue.append(batch)
        if np.array_equal(chosen, rows):
            return index
        return chosen.tolist() if np.ndim(index) else int(chosen[0])

    def _next(self, advance: Callable[..., Any], iterator: Any) -> Any:
        state = self.state
        if state.is_busy:
            return advance(iterator)
        is_stream = isinstance(iterator._dataset, IterableDataset)
        state.fetches += not is_stream  # A stream may draw its own batches.
        try:
            data = advance(iterator)
        except StopIteration:
            vars(iterator).pop(_QUEUE, None)
            raise
        finally:
            state.fetches -= not is_stream
        queue = vars(iterator).get(_QUEUE)
        with state.busy():
            self._label(data, queue.popleft() if queue else None)
        return data

    def _label(self, data: Any, batch: SeenBatch | None) -> None:
        tensors = list(labels.tensors_in(data))
        if batch is None:
            if any((label := labels.label_of(one)) and label.batches for one in tensors):
                return
            if self.state.has_units:
                for tensor in tensors:
                    labels.note_of(tensor).label = labels.MARKED
                return
            batch = self.batches.presumed(len(tensors[0]) if tensors and tensors[0].dim() else 1)
            batch = batch or self.batches.streamed()
        batch.is_seen, batch.is_fetched = any(one.dim() > 1 for one in tensors), True
        label, inputs = batch.label, self.state.ledger.inputs
        for source in label.sources:
            if tensors and source.name not in inputs and len(inputs) < 1000:
                inputs[source.name] = digest(tensors[0])
        for tensor in tensors:
            own = labels.label_of(tensor)
            is_copy = tensor.dim() > 1 and not (tensor._is_view() or (own and own.batches))
            if is_copy and self.batches.is_rescaled(label):
                self.batches.rescale(tensor, label)
            kept = frozenset(s for s in own.sources if s.kind == "marked") if own else frozenset()
            note = labels.note_of(tensor)
            note.spans, note.label = [], label._replace(sources=label.sources | kept)

    def _fetch(self, original: Callable[..., Any], fetcher: Any, index: Any) -> Any:
        dataset = fetcher.dataset
        inner = dataset
        while isinstance(inner, Subset):
            inner = inner.dataset
        if type(inner) is TensorDataset and not self.state.is_busy:
            with torch._C._DisableTorchDispatch():  # Its rows are many, and the batch gets a label.
                rows = [dataset[row] for row in index] if fetcher.auto_collation else dataset[index]
            return fetcher.collate_fn(rows)
        is_batch = self.state.is_paired and fetcher.auto_collation and len(index)
        if not is_batch or not self._draws(inner):
            return original(fetcher, index)
        return fetcher.collate_fn([self._record(dataset, row) for row in index])

    def _draws(self, dataset: Any) -> bool:
        if type(dataset) not in self.draws and type(dataset) is not TensorDataset:
            with self.state.busy():
                before = _states()
                dataset[0]
                self.draws[type(dataset)] = repr(before) != repr(_states())
                _restore(before)
        return self.draws.get(type(dataset), False)

    def _record(self, dataset: Any, row: int) -> Any:
        """One record, whose random transforms depend on nothing but its place."""
        if isinstance(dataset, Subset):
            return self._record(dataset.dataset, int(dataset.indices[row]))
        if not self._draws(dataset):
            return dataset[row]
        with self.state.busy():
            before = _states()
            random.seed(row)
            np.random.seed(row)  # noqa: NPY002
            torch.default_generator.manual_seed(row)
            try:
                return dataset[row]
            finally:
                _restore(before)


def _states() -> tuple[Any, ...]:
    numpy = np.random.get_state()  # noqa: NPY002
    state = torch.default_generator.get_state()
    return random.getstate(), numpy, state, digest(numpy[1]), digest(state)  # type: ignore[index]


def _restore(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])  # noqa: NPY002
    torch.default_generator.set_state(states[2])


def _in_this_process(make: Callable[..., Any], loader: Any) -> Any:
    if not loader.num_workers:
        return make(loader)
    settings = {"num_workers": 0, "timeout": 0, "persistent_workers": False}
    vars(loader).update(settings)  # A loader refuses to have some of these set.
    return make(loader)
