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

Score = Callable[[nn.Module], np.ndarray]


@dataclass(frozen=True)
class Checkpoint:
    """The user's trained `weights`, with their architecture and the weights before training."""

    weights: Any
    model: Any = None
    reference: Any = None

    def gain(self, score: Score) -> np.ndarray:
        """[records]: the scores under the trained weights, less those under the reference."""
        if self.reference is None:
            return scores_under(self.model, [self.weights], score)[0]
        after, before = scores_under(self.model, [self.weights, self.reference], score)
        return after - before


def scores_under(model: Any, sources: Sequence[Any], score: Score) -> np.ndarray:
    """[sources, records]: the scores under each module or checkpoint, loaded into `model`."""
    if isinstance(model, str):
        model = plugins.load(model, "model")
    if model is None:
        model = next((source for source in sources if isinstance(source, nn.Module)), None)
    if model is None:
        raise AuditError(
            "model: a checkpoint needs its architecture, as in --model FILE.py:factory."
        )
    with plugins.user_code("model"):
        module = copy.deepcopy(model) if isinstance(model, nn.Module) else model()
        scores = []
        for source in sources:
            checkpoints.load_into(module, checkpoints.read_state(source))
            scores.append(score(module))
    return np.array(scores)


def nan_findings(scores: np.ndarray) -> list[str]:
    missing = np.isnan(scores).sum()
    return [f"{missing} scores were NaN. They were kept, and rank lowest."] if missing else []
