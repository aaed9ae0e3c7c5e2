"""Trade-off curves: a privacy claim as f-DP, which bounds every attack's ROC curve."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import special

from dpaudit.core.profiles import GaussianProfile, Profile

# A steeper line would only matter at false-positive rates that no audit can reach. Leaving a
# line out can only raise the curve, so every test against it stays valid.
_LARGEST_EPSILON = 30.0
_LINES = 180


@dataclass(frozen=True)
class Roc:
    """A piecewise-linear ROC curve, by its corners from FPR 0 to the point (1, 1)."""

    fpr: np.ndarray
    tpr: np.ndarray

    def __call__(self, fpr: np.ndarray) -> np.ndarray:
        return np.interp(fpr, self.fpr, self.tpr)

    @property
    def auc(self) -> float:
        return float(np.trapezoid(self.tpr, self.fpr))

    @property
    def mirrored(self) -> "Roc":
        """The same attack's curve when it looks for non-members."""
        return Roc(np.append(1 - self.tpr[::-1], 1), np.append(1 - self.fpr[::-1], 1))

    def repeated(self, times: int) -> "Roc":
        """The curve applied `times` times, at its own corners."""
        return Roc(self.fpr, functools.reduce(lambda tpr, _: self(tpr), range(times), self.fpr))

    @staticmethod
    def best(profiles: Iterable[Profile], reach: float) -> "Roc":
        """The best attack's curve, if each direction of the least of `profiles` is exact."""
        epsilons = _epsilons(reach)
        found = (getattr(one, "by_direction", one.delta)(epsilons) for one in profiles)
        remove, add = np.min([np.broadcast_to(both, (2, _LINES)) for both in found], axis=0)
        fpr = np.array([0, *special.expit(np.linspace(-20, 20, 1601)), 1])[:, None]
        slopes = np.exp(epsilons)
        lines = np.minimum(slopes * fpr + remove, 1 - (1 - fpr - add) / slopes)
        return Roc(fpr[:, 0], lines.min(axis=1).clip(0, 1))


@dataclass(frozen=True)
class TradeoffCurve(Roc):
    """A concave bound TPR <= g(FPR) on every attack, symmetric in the two worlds.

    It stores g = 1 - f, where f is the trade-off function of f-DP.
    """

    def for_group(self, size: int) -> "TradeoffCurve":
        """The curve for worlds that differ by `size` records: g applied that many times."""
        if size == 1:
            return self
        half = self.for_group(size // 2)
        whole = half._then(half)
        return whole._then(self) if size % 2 else whole

    def _then(self, other: "TradeoffCurve") -> "TradeoffCurve":
        """Tangents to the composition, whose corners are its own and the preimages of other's."""
        fpr = np.concatenate([self.fpr, np.interp(other.fpr, self.tpr, self.fpr)])
        epsilons = _LARGEST_EPSILON * np.linspace(0, 1, _LINES) ** 3
        deltas = np.max(other(self(fpr)) - np.exp(epsilons)[:, None] * fpr, axis=1)
        return TradeoffCurve.from_points(epsilons, deltas)

    @classmethod
    def from_points(cls, epsilons: np.ndarray, deltas: np.ndarray) -> "TradeoffCurve":
        """The curve that all the (epsilon, delta) guarantees impose together.

        Each gives the line TPR <= exp(epsilon) FPR + delta. Their lower envelope, up to the
        anti-diagonal, is half of the curve, and its mirror image is the other half.
        """
        usable = (epsilons <= _LARGEST_EPSILON) & (deltas < 1)
        lines = sorted(
            zip(np.exp(epsilons[usable]).tolist(), deltas[usable].tolist(), strict=True),
            key=lambda line: (-line[0], line[1]),
        )
        if not lines:
            return cls(np.array([0.0, 1.0]), np.array([1.0, 1.0]))
        envelope: list[tuple[float, float, float]] = []  # (first FPR, slope, intercept)
        for slope, intercept in lines:
            if envelope and slope == envelope[-1][1]:
                continue
            start = 0.0
            while envelope:
                start = (intercept - envelope[-1][2]) / (envelope[-1][1] - slope)
                if start > envelope[-1][0]:
                    break
                envelope.pop()
                start = 0.0
            envelope.append((start, slope, intercept))
        starts, slopes, intercepts = np.array(envelope).T
        middle = np.max((1 - intercepts) / (1 + slopes))
        before = starts < middle
        fpr = starts[before]
        tpr = (slopes * starts + intercepts)[before]
        return cls(
            np.maximum.accumulate(np.concatenate([fpr, [middle], 1 - tpr[::-1], [1.0]])),
            np.maximum.accumulate(np.concatenate([tpr, [1 - middle], 1 - fpr[::-1], [1.0]])),
        )

    @classmethod
    def from_epsilon(cls, epsilon: float, delta: float) -> "TradeoffCurve":
        """The curve of one (epsilon, delta) guarantee."""
        return cls.from_points(np.array([epsilon]), np.array([delta]))

    @classmethod
    def from_mu(cls, mu: float) -> "TradeoffCurve":
        """The curve of mu-Gaussian DP, as a polygon of tangents that lies just above it."""
        return cls.from_profiles([GaussianProfile(mu)], reach=mu * (mu / 2 + 7))

    @classmethod
    def from_profiles(cls, profiles: Iterable[Profile], reach: float) -> "TradeoffCurve":
        """The curve from the best of `profiles` at each epsilon from 0 to `reach`."""
        epsilons = _epsilons(reach)
        deltas = np.min([profile.delta(epsilons) for profile in profiles], axis=0)
        return cls.from_points(epsilons, deltas)


def _epsilons(reach: float) -> np.ndarray:
    top = min(reach, _LARGEST_EPSILON) if math.isfinite(reach) else _LARGEST_EPSILON
    return top * np.linspace(0, 1, _LINES) ** 2  # Most of the area is near epsilon 0.
