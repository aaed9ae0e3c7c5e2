"""Attacks that learn from shadow runs, which the adversary trains apart from the audited ones."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dpaudit.attacks.membership import gaussian_log_ratio
from dpaudit.core.training import Attack, Release
from dpaudit.engine.precision import double

Shadows = dict[int, Tensor]
"""By the number of steps, the parameters [2, runs, P] of non-members and then of members."""


@dataclass(frozen=True)
class Lira:
    """LiRA: the log ratio of two Gaussians, fitted to a statistic of each world's shadow runs."""

    statistic: Attack
    fits: dict[int, list[tuple[float, float]]]
    """By the number of steps, each world's centre and deviation."""

    @classmethod
    def fitted(cls, statistic: Attack, shadows: Shadows) -> "Lira":
        def fit(values: Tensor) -> tuple[float, float]:
            return float(values.median()), max(float(values.std()), 1e-6)

        return cls(
            statistic,
            {
                steps: [fit(statistic(Release(world, steps))) for world in worlds]
                for steps, worlds in shadows.items()
            },
        )

    def __call__(self, release: Release) -> Tensor:
        outside, inside = self.fits[release.steps]
        return gaussian_log_ratio(self.statistic(release), outside, inside)


@dataclass(frozen=True)
class Classifier:
    """Logistic regression on the parameters themselves, from scikit-learn."""

    weights: dict[int, Tensor]
    """[P], by the number of steps."""

    @classmethod
    def fitted(cls, shadows: Shadows) -> "Classifier":
        from sklearn.linear_model import LogisticRegression

        def fit(worlds: Tensor) -> Tensor:
            features = worlds.flatten(0, 1).double().nan_to_num(0, 0, 0).numpy()
            features -= features.mean(axis=0)
            # One scale for all parameters, and a penalty strong enough for P far above the runs.
            features /= np.sqrt((features**2).sum(axis=1).mean()) or 1.0
            member = np.arange(len(features)) >= worlds.shape[1]
            found = LogisticRegression(C=1.0, tol=1e-8, max_iter=1000).fit(features, member)
            return torch.from_numpy(found.coef_[0])

        return cls({steps: fit(worlds) for steps, worlds in shadows.items()})

    def __call__(self, release: Release) -> Tensor:
        return double(release.parameters) @ self.weights[release.steps]
