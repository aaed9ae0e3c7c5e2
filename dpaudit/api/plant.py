"""`plant`: canaries for an audit of one training run."""

from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import Dataset

from dpaudit.one_run import planting
from dpaudit.results.store import Place


def plant(
    dataset: Any,
    manifest: Place,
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
    return planting.plant(dataset, Path(manifest), kind, count, model, classes, seed)
