"""Planting canaries in the user's own data set, for an audit of one training run."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from dpaudit.canaries import head
from dpaudit.canaries.manifest import Manifest
from dpaudit.core.errors import AuditError, suggestion

KINDS = ("gradient", "mislabelled", "blank", "text")
_LOOKED_AT = 2000  # Records read to learn the classes and the range of the features.


def plant(
    dataset: Any,
    manifest: str | os.PathLike[str],
    kind: str = "mislabelled",
    count: int = 1000,
    *,
    model: nn.Module | None = None,
    classes: int | None = None,
    seed: int | None = None,
) -> Dataset[Any]:
    """`dataset` with about half of `count` canaries in it, each included by a fair coin.

    Train on the result anywhere, and then give `manifest` to `audit_checkpoint`.

    Args:
        dataset: Pairs of an input and a class index. For "text": tensors of token ids, or tuples
            or dicts of them, as for a causal language model.
        manifest: Where the canaries and their coins are saved. Keep it secret: it reveals the
            members. If it exists it is read, so that a restarted job trains on the same data.
        kind: "gradient": a crafted gradient on a weight added to `model`, the strongest test of
            the clipping and the noise. "mislabelled": a record taken out of the data set, with a
            wrong label. "blank": an empty input with a few features lit, and a random label.
            "text": random tokens.
        model: For "gradient". It is changed in place, so do this before making its optimizer.
        classes: The number of classes, or of tokens. By default, as many as a sample shows.
        seed: Leave it out, except in tests: whoever knows it knows the coins.
    """
    if kind not in KINDS:
        raise AuditError(f"kind: unknown kind {kind!r}. {suggestion(kind, KINDS)}")
    if count < 2 or (kind == "mislabelled" and count > len(dataset)):
        raise AuditError(f"count: cannot make {count} canaries for {len(dataset)} records.")
    if (kind == "gradient") != (model is not None):
        raise AuditError('model: pass it if, and only if, the kind is "gradient".')
    path, settings = Path(manifest), {"kind": kind, "count": count, "records": len(dataset)}
    if path.exists():
        made = Manifest.load(path)
        if made.settings != settings:
            raise AuditError(
                f"manifest: {path} holds other canaries ({made.settings}). Name a new file."
            )
    else:
        made = _make(dataset, settings, classes, np.random.default_rng(seed))
        made.save(path)
    if model is not None:
        head.attach(model, count)
    return Planted(dataset, made)


def _input(item: Any) -> np.ndarray:
    if isinstance(item, Mapping):
        item = item["input_ids"]
    elif isinstance(item, tuple | list) and np.ndim(item[0]):
        item = item[0]
    return torch.as_tensor(item).detach().cpu().numpy()


def _make(
    dataset: Any, settings: dict[str, Any], classes: int | None, rng: np.random.Generator
) -> Manifest:
    kind, count, order = settings["kind"], settings["count"], rng.permutation(len(dataset))
    try:
        items = [dataset[int(i)] for i in order[: max(_LOOKED_AT, count * (kind == "mislabelled"))]]
        inputs = [_input(item) for item in items]
        seen = (
            np.concatenate(inputs) if kind == "text" else np.array([int(item[1]) for item in items])
        )
    except (TypeError, ValueError, KeyError, IndexError, RuntimeError) as error:
        expected = "token ids" if kind == "text" else "(input, class index) pairs"
        raise AuditError(f"dataset: {kind} canaries need {expected} ({error}).") from error
    classes, like = classes or max(2, int(seen.max()) + 1), inputs[0]
    labels, removed = np.zeros(count, np.int64), np.zeros(0, np.int64)
    if kind == "text":
        made = rng.integers(classes, size=(count, len(like)))
    elif kind == "gradient":
        made = head.marked_inputs(count, like.shape)
    elif kind == "mislabelled":
        made, removed = np.stack(inputs[:count]), order[:count]
        labels = (seen[:count] + rng.integers(1, classes, count)) % classes
    else:  # Wholly blank canaries would all be one record.
        lit = rng.random((count, like.size)).argsort(axis=1) < max(
            min(3, like.size - 1), like.size // 50
        )
        made = lit.reshape(count, *like.shape) * max(x.max() for x in inputs)
        labels = rng.integers(classes, size=count)
    if kind == "gradient" and like.dtype.kind != "f":
        raise AuditError("kind: gradient canaries need floating-point inputs.")
    return Manifest(settings, made.astype(like.dtype), labels, rng.random(count) < 0.5, removed)


class Planted(Dataset[Any]):
    """The remaining records, and then the member canaries in the form of those records."""

    def __init__(self, dataset: Any, manifest: Manifest) -> None:
        self.dataset, self.text = dataset, manifest.settings["kind"] == "text"
        self.kept = np.setdiff1d(np.arange(len(dataset)), manifest.removed)
        # Only the members, so that this object does not give the other canaries away.
        self.inputs, self.labels = (
            manifest.inputs[manifest.member],
            manifest.labels[manifest.member],
        )
        self.example = dataset[0]

    def __len__(self) -> int:
        return len(self.kept) + len(self.inputs)

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        if index < len(self.kept):
            return self.dataset[int(self.kept[index])]
        x, label, example = (
            self.inputs[index - len(self.kept)],
            self.labels[index - len(self.kept)],
            self.example,
        )
        if isinstance(example, Mapping):
            ours = {"input_ids": x, "labels": x, "attention_mask": np.ones_like(x)}
            return {
                key: _like(ours[key], value) if key in ours else value
                for key, value in example.items()
            }
        if not self.text:
            return _like(x, example[0]), _like(label, example[1])
        return (
            tuple(_like(x, part) for part in example)
            if isinstance(example, tuple)
            else _like(x, example)
        )


def _like(value: Any, example: Any) -> Any:
    """`value` in the type of `example`, so that a loader can put them in one batch."""
    if isinstance(example, torch.Tensor):
        return torch.tensor(value).to(example)
    return (
        value.astype(example.dtype)
        if isinstance(example, np.ndarray | np.generic)
        else value.tolist()
    )
