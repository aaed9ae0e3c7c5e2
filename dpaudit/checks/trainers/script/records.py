"""Which records the script reads: the batches that its loaders deliver, and its data sets."""

import collections
import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import ConcatDataset, Subset, dataloader

from dpaudit.checks.trainers.script import patching

_PREFIX = 1024  # The numbers of a batch by which it is recognised.
_SCAN_SECONDS = 3.0
_ROWS_COMPARED = 8


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in a batch, or in a call's arguments or result."""
    if not isinstance(value, dict) and hasattr(value, "items"):  # A tokenizer's batch.
        value = dict(value.items())
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and not leaf.is_sparse]


def _prefix(batch: Tensor) -> tuple[int, np.ndarray]:
    """A batch's numbers in each row, and its first numbers."""
    return batch[0].numel(), batch.detach().reshape(-1)[:_PREFIX].cpu().float().numpy().copy()


def _resemble(first: tuple[int, np.ndarray], second: tuple[int, np.ndarray]) -> bool:
    """Whether two batches are the same but for scaling, or for the end of each row."""
    size = min(len(first[1]), len(second[1]))
    if first[0] != second[0]:
        size = min(size, first[0], second[0])
    if size < 8:
        return False
    a, b = (values[:size].astype(float) - values[:size].mean() for _, values in (first, second))
    return bool(a @ b > 0.9999 * np.sqrt((a @ a) * (b @ b)))


def resolved(dataset: Any, indices: np.ndarray) -> tuple[Any, np.ndarray]:
    """The data set under any `Subset`s, and these records' indices in it."""
    while isinstance(dataset, Subset):
        dataset, indices = dataset.dataset, np.asarray(dataset.indices, int)[indices]
    return dataset, indices


@dataclass(eq=False)
class Delivery:
    """A batch that a loader gave to the script."""

    dataset: Any
    indices: np.ndarray
    prefixes: list[tuple[int, np.ndarray]]
    used: bool = False
    """Whether a noised step has been traced to it."""

    def resembles(self, batch: Tensor) -> bool:
        return batch.numel() > 0 and any(_resemble(_prefix(batch), one) for one in self.prefixes)


class Loaders:
    """A watch on every `DataLoader`. Their samplers run in this process, whatever their workers."""

    def __init__(self) -> None:
        self.recent: collections.deque[Delivery] = collections.deque(maxlen=4096)
        base = dataloader._BaseDataLoaderIter
        patching.around(base, "_reset", self._reset)
        patching.around(base, "_next_index", self._sampled)
        patching.around(base, "__next__", self._delivered)

    @staticmethod
    def _reset(original: Callable[..., Any], iterator: Any, *args: Any, **kwargs: Any) -> Any:
        vars(iterator).pop("_dpaudit_sampled", None)
        return original(iterator, *args, **kwargs)

    @staticmethod
    def _sampled(original: Callable[..., Any], iterator: Any) -> Any:
        indices = original(iterator)
        vars(iterator).setdefault("_dpaudit_sampled", collections.deque()).append(indices)
        return indices

    def _delivered(self, original: Callable[..., Any], iterator: Any) -> Any:
        batch = original(iterator)
        sampled = vars(iterator).get("_dpaudit_sampled")
        with contextlib.suppress(TypeError, ValueError):  # A sampler may give keys, or nothing.
            indices = np.asarray(sampled.popleft() if sampled else None, int)
            if indices.ndim == 1:
                inputs = [x for x in tensors_in(batch) if x.dim() > 1 and x.numel()]
                self.recent.append(
                    Delivery(iterator._dataset, indices, [*map(_prefix, inputs[:2])])
                )
        return batch

    def delivery_of(self, inputs: Sequence[Tensor]) -> Delivery | None:
        """The latest batch that one of a call's first `inputs` came from, if it can be told."""
        batches = [x for x in inputs if x.dim() > 1][:2]
        for delivery in itertools.islice(reversed(self.recent), 4):
            if any(map(delivery.resembles, batches)):
                return delivery
        return None

    def unused(self, is_private: Callable[[Any], bool], most: int) -> list[Delivery]:
        """The latest `most` private batches that no step has used, oldest first."""
        found: list[Delivery] = []
        for delivery in reversed(self.recent):
            if delivery.used or len(found) == most:
                break
            if is_private(delivery.dataset):
                found.append(delivery)
        return found[::-1]


def row_keys(inputs: Sequence[Tensor]) -> list[int]:
    """Digests of the first rows of a call's first input, to look for in a `Records`."""
    batch = next((x for x in inputs if x.dim() > 1), torch.zeros(0))
    return [_digest(row) for row in batch[:_ROWS_COMPARED]]


def _digest(values: Any) -> int:
    return hash(torch.as_tensor(values).detach().cpu().float().numpy().tobytes())


class Records:
    """A data set's records, known by their place in it and, if need be, by their content."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.root, self.indices = resolved(dataset, np.arange(len(dataset)))
        self._overlaps: dict[int, tuple[Any, bool]] = {id(dataset): (dataset, True)}

    @functools.cached_property
    def digests(self) -> set[int]:
        """Those of the inputs that could be read in a few seconds, if most of them differ."""
        found, deadline = [], time.monotonic() + _SCAN_SECONDS
        with torch.random.fork_rng(devices=[]), contextlib.suppress(Exception):
            for index in range(len(self.dataset)):
                parts = tree_leaves(self.dataset[index], is_leaf=_is_array)
                found.append(_digest(next(part for part in parts if _is_array(part))))
                if time.monotonic() > deadline:
                    break
        return set(found) if len(set(found)) > 0.9 * len(found) else set()

    @property
    def copies(self) -> int:
        """The most places that one record has, where `Subset` or `ConcatDataset` shows that."""
        parts: list[Any] = (
            self.root.datasets if isinstance(self.root, ConcatDataset) else [self.root]
        )
        places = [resolved(part, np.arange(len(part))) for part in parts]
        roots = list(dict.fromkeys(id(root) for root, _ in places))
        keys = np.concatenate([len(roots) * at + roots.index(id(root)) for root, at in places])
        return int(np.unique(keys[self.indices], return_counts=True)[1].max(initial=1))

    def keys(self) -> set[Hashable]:
        """A key for each record by its place, and another by its content."""
        return {(id(self.root), index) for index in self.indices.tolist()} | self.digests

    def overlaps(self, dataset: Any) -> bool:
        """Whether another data set holds some of the same records."""
        if id(dataset) not in self._overlaps:
            other = Records(dataset)
            if other.root is self.root:
                shared = bool(np.isin(other.indices, self.indices).any())
            else:
                shared = len(other.indices) == len(self.indices) and self._mostly(other.digests)
            self._overlaps[id(dataset)] = dataset, shared
        return self._overlaps[id(dataset)][1]

    def _mostly(self, digests: set[int]) -> bool:
        return 2 * len(digests & self.digests) > min(len(digests), len(self.digests)) > 0

    def holds(self, delivery: Delivery | None, rows: list[int]) -> bool:
        """Whether a batch, known by its `delivery` or else by its `row_keys`, has some of them."""
        if delivery is not None:
            root, indices = resolved(delivery.dataset, delivery.indices)
            if root is self.root:
                return bool(np.isin(indices, self.indices).any())
        return self._mostly(set(rows)) or bool(delivery and self.overlaps(delivery.dataset))


def _is_array(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], int | float)
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0
