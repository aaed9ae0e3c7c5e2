"""Scoring records under the user's trained models."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from dpaudit.core import plugins
from dpaudit.core.errors import AuditError
from dpaudit.readers import checkpoints

Scorer = Callable[[nn.Module], np.ndarray]


@dataclass(frozen=True)
class Checkpoint:
    """The user's trained `weights`, with their architecture and the weights before training."""

    weights: Any
    model: Any = None
    reference: Any = None
    clip_share: float | None = None
    """The part of the whole clip norm that the added weights had, under per-layer clipping."""
    schedule: str | Sequence[float] | None = None
    """The declared learning rates, by name or step by step."""

    def gain(self, score: Scorer) -> np.ndarray:
        """[records]: the scores under the trained weights, less those under the reference."""
        if self.reference is None:
            return scores_under(self.model, [self.weights], score)[0]
        after, before = scores_under(self.model, [self.weights, self.reference], score)
        return after - before


def require_share(clip_share: float | None) -> None:
    if clip_share is not None and not 0 < clip_share <= 1:
        raise AuditError(f"clip_share: should be above 0 and at most 1 (got {clip_share}).")


def scores_under(model: Any, sources: Sequence[Any], score: Scorer) -> np.ndarray:
    """[sources, records]: the scores under each module or checkpoint, loaded into `model`."""
    if isinstance(model, str):
        model = plugins.load(model, "model")
    if model is None:
        model = next((source for source in sources if isinstance(source, nn.Module)), None)
    if model is None:
        raise AuditError(
            "model: a checkpoint needs its architecture, as in --model FILE.py:factory."
        )
    scores = []
    with plugins.user_code("model"):
        for source in sources:  # Each gets a fresh module, as an adapter changes the one it is on.
            module = copy.deepcopy(model) if isinstance(model, nn.Module) else model()
            scores.append(score(checkpoints.load_into(module, source)))
    return np.array(scores)


def nan_findings(scores: np.ndarray) -> list[str]:
    missing = np.isnan(scores).sum()
    return [f"{missing} scores were NaN. They were kept, and rank lowest."] if missing else []
