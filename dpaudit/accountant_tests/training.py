"""The test of all an accountant's answers for one event at once, on trained final models.

Its answers at many deltas make a trade-off curve. The whole ROC can refute that with far fewer
models than any single answer takes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dpaudit.accountant_tests.lower_bounds import FromScores
from dpaudit.core.curves import TradeoffCurve
from dpaudit.estimators import auc, claims
from dpaudit.estimators.ranks import Ranking
from dpaudit.results.schema import Answer
from dpaudit.verdicts.judge import LEAST_POWER
from dpaudit.verdicts.tests import Power

_FOLLOW_UP, _MOST_MODELS = 10, 20_000  # An epsilon that is 20% too low takes about this many.


@dataclass(frozen=True)
class CurveTest:
    refuted: bool
    models: int
    noise_ratio: float
    """An estimate of the largest share of the noise that it would catch, four times in five."""
    models_needed: int | None
    """An estimate of the models at which that share is a half, if any number would do."""

    @classmethod
    def of(cls, answers: Sequence[Answer], scores: FromScores) -> "CurveTest":
        """Test the scores, and if they come close to the curve those of more models.

        The two analyses share the significance level equally.
        """
        given = [(a.epsilon_claimed, a.setting["delta"]) for a in answers]
        points = [(max(epsilon, 0), delta) for epsilon, delta in given if epsilon is not None]
        curve = TradeoffCurve.from_points(*np.array(points, float).reshape(-1, 2).T)
        ranking, significance = scores.ranking, scores.significance / 2
        first = cls._analysis(curve, ranking, significance)
        models = sum(ranking.sizes)
        more = min(_FOLLOW_UP * models, _MOST_MODELS)
        deviation = auc.AucLaw(curve, *ranking.sizes).deviation
        is_close = ranking.auc > curve.auc - deviation
        if first.has_power and is_close and not first.refuted and more >= 2 * models:
            return cls._analysis(curve, scores.train(more), significance)
        return first

    @classmethod
    def _analysis(cls, curve: TradeoffCurve, ranking: Ranking, significance: float) -> "CurveTest":
        allowed, measured = (auc.separation(max(area, 0.5)) for area in (curve.auc, ranking.auc))
        needed = claims.detectable_separation(curve, ranking.sizes, significance)
        at_half = min(min(allowed, measured) / LEAST_POWER, 16)
        return cls(
            claims.p_value(ranking, curve) <= significance,
            sum(ranking.sizes),
            Power.of(allowed, measured, needed).noise_ratio,
            claims.models_needed(at_half, curve, significance),
        )

    @property
    def has_power(self) -> bool:
        return self.noise_ratio >= LEAST_POWER
