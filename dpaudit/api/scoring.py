"""`estimate`: bounds from scores that the user already has."""

import numpy as np
from numpy.typing import ArrayLike

from dpaudit.api.results import Result
from dpaudit.core.settings import parse
from dpaudit.estimators.ranks import Ranking
from dpaudit.estimators.samples import IndependentRuns
from dpaudit.game import verdict
from dpaudit.game.evidence import Evidence
from dpaudit.game.recipe import Levels


def estimate(
    members: ArrayLike, non_members: ArrayLike, delta: float = 1e-5, confidence: float = 0.95
) -> Result:
    """Lower bounds on epsilon from one score per independent run, higher for a member."""
    levels = parse(Levels, {"delta": delta, "confidence": confidence})
    ranking = Ranking.of(members, non_members)
    outcome = verdict.judge(IndependentRuns(ranking), levels, None, threat_model="supplied-scores")
    scores = np.concatenate([ranking.members, ranking.non_members])
    return Result.showing(
        Evidence(outcome, scores, np.arange(len(scores)) < outcome.members, None), None
    )
