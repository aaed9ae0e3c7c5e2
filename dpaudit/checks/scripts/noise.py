"""The inspection of a training's noise: its size in each tensor and step, and its freshness.

A sum of n squared draws, in units of the accounted deviation, is chi-squared if the claim holds.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from dpaudit.checks.scripts import log
from dpaudit.core.profiles import bisect
from dpaudit.estimators.apparent_noise import ApparentNoise
from dpaudit.verdicts import premises
from dpaudit.verdicts.evidence import Premise

_POOLED, _TENSORS, _STEPS = 0.6, 0.3, 0.1  # The tests' weights.


def _quantile(draws: np.ndarray, chance: float) -> np.ndarray:
    return 2 * special.gammaincinv(draws / 2, chance)


@dataclass(frozen=True)
class _Draws:
    """Groups of draws, each of which should have at least the accounted deviation."""

    places: list[str]
    squares: np.ndarray
    draws: np.ndarray
    rounding: float
    among: int
    """The number of groups that its tests and limits are corrected for."""

    @classmethod
    def of(cls, groups: Sequence[tuple[str, float, int]], rounding: float) -> "_Draws":
        kept = [group for group in groups if group[2]]
        squares, draws = (np.array([group[i] for group in kept], float) for i in (1, 2))
        return cls([group[0] for group in kept], squares, draws, rounding, len(kept))

    def only(self, index: int) -> "_Draws":
        one = slice(index, index + 1)
        return _Draws(
            self.places[one], self.squares[one], self.draws[one], self.rounding, self.among
        )

    @property
    def ratios(self) -> np.ndarray:
        """Each group's deviation, over the accounted one."""
        return np.sqrt(self.squares / self.draws)

    @functools.cached_property
    def p_values(self) -> np.ndarray:
        """Each group's, corrected for their number."""
        allowed = self.squares * (1 + self.rounding) ** 2
        return self.among * special.gammainc(self.draws / 2, allowed / 2)

    def limits(self, significance: float) -> tuple[np.ndarray, np.ndarray]:
        """Lower and upper limits on the ratios. Each side holds for all groups at once."""
        each = significance / self.among
        most = 2 * special.gammainccinv(self.draws / 2, each)
        with np.errstate(divide="ignore", invalid="ignore"):
            high = np.nan_to_num(self.squares / _quantile(self.draws, each), nan=0, posinf=np.inf)
        return np.sqrt(self.squares / most) / (1 + self.rounding), np.sqrt(high) * (
            1 + self.rounding
        )

    def detectable(self, significance: float) -> np.ndarray:
        """The ratio at which each group would be caught, four times in five."""
        critical = _quantile(self.draws, significance / self.among)
        return np.sqrt(critical / _quantile(self.draws, 0.8)) / (1 + self.rounding)


@dataclass(frozen=True)
class _Measurement:
    """The noise over the accounted noise, in the part of the training that looks worst."""

    draws: _Draws
    shares: np.ndarray
    """The part of a record's clip norm that each group of draws has to hide."""
    p_value: float
    place: str = ""

    def effective(self, ratios: np.ndarray) -> float:
        """The one ratio that would hide a record as well as these do."""
        with np.errstate(divide="ignore"):
            return float(1 / np.linalg.norm(self.shares / ratios))

    @property
    def ratio(self) -> float:
        return self.effective(self.draws.ratios)

    def limits(self, significance: float) -> tuple[float, float]:
        low, high = self.draws.limits(significance)
        return self.effective(low), self.effective(high)


class Noise:
    """`significance` is the level of its test."""

    def __init__(self, training: log.Training, significance: float) -> None:
        self.training, self.significance = training, significance
        self.multipliers = [step.noise_multiplier for step in training.steps]
        self.measured: _Measurement | None = None
        self.detectable_ratio = 0.0
        tensors = [tensor for tensor in training.tensors if tensor.draws]
        if training.own_noise and any(tensor.share < 1 for tensor in tensors):
            if tensors := [tensor for tensor in tensors if tensor.share]:
                self._measure_per_layer(tensors)
        elif tensors:
            self._measure_flat(tensors)

    def _draws(self, groups: Sequence[tuple[str, float, int]]) -> _Draws:
        return _Draws.of(groups, self.training.rounding)

    def _measure_flat(self, tensors: list[log.TensorNoise]) -> None:
        """A record may put its whole norm anywhere, so no tensor and no step may fall short."""
        pooled = self._draws([("", sum(t.squares for t in tensors), sum(t.draws for t in tensors))])
        steps = enumerate(self.training.steps, 1)
        tests = (
            (pooled, _POOLED),
            (self._draws([(f" in {t.name}", t.squares, t.draws) for t in tensors]), _TENSORS),
            (self._draws([(f" in step {i}", s.squares, s.draws) for i, s in steps]), _STEPS),
        )
        p_value = min(1.0, *(float(draws.p_values.min()) / weight for draws, weight in tests))
        self.measured = _Measurement(pooled, np.ones(1), p_value)
        self.detectable_ratio = float(pooled.detectable(_POOLED * self.significance)[0])
        for draws, weight in tests[1:]:  # One that is clearly worse than the whole is named.
            highs = draws.limits(weight * self.significance)[1]
            if count := int((highs < min(1, self.measured.limits(0.001)[0])).sum()):
                worst = int(highs.argmin())
                place = draws.places[worst] + (f" (the worst of {count})" if count > 1 else "")
                self.measured = _Measurement(draws.only(worst), np.ones(1), p_value, place)
                break

    def _measure_per_layer(self, tensors: list[log.TensorNoise]) -> None:
        """Each tensor hides only its own bound, so more noise in one can make up for another."""
        draws = self._draws([(t.name, t.squares, t.draws) for t in tensors])
        whole = _Measurement(draws, np.array([tensor.share for tensor in tensors]), 1.0)
        # The depth of the smallest significance at which the upper limit is still under 1.
        depth = bisect(lambda x: x > 700 or whole.limits(math.exp(-x) / 2)[1] >= 1, precision=1e-3)
        p_value = 1.0 if whole.limits(0.5)[1] >= 1 else math.exp(-depth * (1 - 1e-3)) / 2
        self.measured = _Measurement(draws, whole.shares, p_value)
        detectable = draws.detectable(self.significance)
        self.detectable_ratio = min(1.0, 1 / max(whole.effective(1 / detectable), 1e-300))

    @property
    def p_value(self) -> float:
        return self.measured.p_value if self.measured else 1.0

    @property
    def is_short(self) -> bool:
        return self.p_value <= self.significance

    def ratio_limits(self, significance: float) -> tuple[float, float]:
        """Limits on the noise over the accounted noise."""
        return self.measured.limits(significance) if self.measured else (1.0, 1.0)

    @property
    def apparent(self) -> ApparentNoise | None:
        """The noise multiplier. Under a schedule it is that of the least noisy steps."""
        if (measured := self.measured) is None:
            return None

        def inverse(ratio: float) -> float:
            return 1 / ratio if ratio else math.inf

        def limits(significance: float) -> tuple[float, float]:
            low, high = measured.limits(significance)
            return inverse(high), inverse(low)

        return ApparentNoise(min(self.multipliers), inverse(measured.ratio), limits)

    def size(self, name: str) -> Premise:
        claimed = premises.span(self.multipliers)
        if min(self.multipliers) == 0:
            cause = "The script's noise multiplier is 0, so it claims no privacy to test."
            return premises.failed(name, claimed, "-", cause, proves_loss=False)
        if self.measured is None:
            return premises.failed(name, claimed, "-", "No noise could be measured.", False)
        ratio = self.measured.ratio
        observed = premises.span([float(f"{ratio * noise:.4g}") for noise in self.multipliers])
        return premises.inspected(name, claimed, observed, self._cause(self.measured))

    def _cause(self, measured: _Measurement) -> str | None:
        if not self.is_short:
            return None
        if self.training.repeated_noise:  # That is the fault, and it leaves few draws to measure.
            return ""
        least, ratio = min(self.multipliers), measured.ratio
        words = (
            f"There is too little noise{measured.place}: its multiplier is measured at "
            f"{ratio * least:.3g}, where {least:.3g} is accounted for."
        )
        bound = max(step.bound or 0 for step in self.training.steps)
        if bound > 1 + 10 * self.training.rounding:
            words += (
                f" A record's clipped gradient is up to {bound:.3g} times as long as the clip norm "
                "that scales the noise: the clipping uses another norm, or is not done record by "
                "record."
            )
        return words


def freshness(training: log.Training, significance: float) -> Premise:
    """Whether draws are unrelated between steps, tensors and weights."""
    name, claimed = "noise draws", "independent"
    remedy = "Look for a generator that is seeded again during training, or a draw that is kept."
    if training.repeated_noise:
        cause = (
            f"The same noise is added to {training.repeated_noise}, so their difference has none. "
            + remedy
        )
        return premises.failed(name, claimed, "repeated", cause, proves_loss=True)
    related = [
        (max(one.same, one.pairs - one.same) / one.pairs, one.between)
        for one in training.agreements
        if 2 * special.bdtr(min(one.same, one.pairs - one.same), one.pairs, 0.5)
        <= significance / len(training.agreements)
    ]
    if not related:
        return premises.held(name, claimed, "no relation found")
    share, between = max(related)
    cause = (
        f"The noise is not fresh: its signs are related {share:.1%} of the time between {between}."
    )
    return premises.failed(name, claimed, "related", f"{cause} {remedy}", share >= 0.99)
