"""The outcome for many records of one trained model, with every one-run estimator."""

from typing import Any

import numpy as np

from dpaudit.core.profiles import GaussianProfile
from dpaudit.estimators import one_run
from dpaudit.estimators.ranks import TIE_RISK
from dpaudit.estimators.samples import ManyCanaries
from dpaudit.game import verdict
from dpaudit.game.evidence import Evidence
from dpaudit.game.result import Estimate
from dpaudit.game.stated import ClaimSettings

_ASSUMPTIONS = [
    "The bound on epsilon (Steinke et al.), the bound on mu and the verdict (Mahloujifar et al.) "
    "assume only that each record's membership was its own fair coin, and that the scores were "
    "computed without knowing the coins.",
]


def judge(
    scores: np.ndarray,
    member: np.ndarray,
    stated: ClaimSettings,
    assumptions: list[str],
    cosines: bool = False,
    **context: Any,
) -> Evidence:
    """`scores` and `member` are [runs, canaries]. With `cosines`, the scores are weights."""
    sample, claim, delta = ManyCanaries(scores, member), stated.claim, stated.delta
    both_ends = sample.pooled[: len(sample.pooled) // 2 + 1]
    mu = one_run.xiang(both_ends, (1 - stated.confidence) * (1 - TIE_RISK))
    condition = "a lower bound only if the canaries are independent Gaussian channels"
    estimates = {
        "xiang_epsilon": Estimate(
            name="Epsilon by Xiang et al.",
            value=GaussianProfile(mu).epsilon_from_below(delta),
            condition=condition,
        )
    }
    if cosines:
        mu = one_run.cosine_estimate(scores[member], scores[~member])
        condition = "an estimate from a Gaussian fit, not a bound"
        estimates["cosine_epsilon"] = Estimate(
            name="Epsilon by cosines", value=GaussianProfile(mu).epsilon(delta), condition=condition
        )
    outcome = verdict.judge(
        sample,
        stated,
        claim,
        stated.upper,
        assumptions=assumptions + _ASSUMPTIONS,
        estimates=estimates,
        **context,
    )
    return Evidence.of(outcome, scores, member, claim.curve if claim else None)
