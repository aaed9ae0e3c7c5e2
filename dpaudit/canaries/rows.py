"""The rows of the user's data set: reading their inputs, and making canaries in their form."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset


def input_of(row: Any) -> np.ndarray:
    """The model's input in a row: a tensor, the first of a tuple, or a dict's token ids."""
    if isinstance(row, Mapping):
        row = row["input_ids"]
    elif isinstance(row, tuple | list) and np.ndim(row[0]):
        row = row[0]
    return torch.as_tensor(row).detach().cpu().numpy()


def like(value: Any, example: Any) -> Any:
    """`value` in the type of `example`, so that a loader can put them in one batch."""
    if isinstance(example, torch.Tensor):
        return torch.tensor(value).to(example)
    if isinstance(example, np.ndarray | np.generic):
        return value.astype(example.dtype)
    return value.tolist()


def labelled(example: Any, x: np.ndarray, label: np.ndarray) -> Any:
    """An (input, label) pair in the form of `example`."""
    return like(x, example[0]), like(label, example[1])


def text(example: Any, tokens: np.ndarray) -> Any:
    """A row of `tokens` in the form of `example`, as a causal language model takes it."""
    if isinstance(example, Mapping):
        ours = {"input_ids": tokens, "labels": tokens, "attention_mask": np.ones_like(tokens)}
        return {k: like(ours[k], value) if k in ours else value for k, value in example.items()}
    if isinstance(example, tuple):
        return tuple(like(tokens, part) for part in example)
    return like(tokens, example)


class Planted(Dataset[Any]):
    """The records of `dataset` that were not `removed`, and then `count` canaries."""

    def __init__(
        self, dataset: Any, removed: np.ndarray, count: int, canary: Callable[[int], Any]
    ) -> None:
        self.dataset, self.count, self.canary = dataset, count, canary
        self.kept = np.setdiff1d(np.arange(len(dataset)), removed)

    def __len__(self) -> int:
        return len(self.kept) + self.count

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        if index < len(self.kept):
            return self.dataset[int(self.kept[index])]
        return self.canary(index - len(self.kept))
