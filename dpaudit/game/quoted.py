"""The estimates that stand beside the bounds of independent runs, each with its label."""

from scipy import special

from dpaudit.estimators import auc, metrics
from dpaudit.estimators.clopper_pearson import ClopperPearson
from dpaudit.estimators.ranks import Ranking
from dpaudit.game.result import Estimate


def estimates(
    ranking: Ranking, counts: ClopperPearson, delta: float, level: float, independent: bool
) -> dict[str, Estimate]:
    kind = "an estimate" if independent else "an estimate; the interval assumes independent scores"

    def figure(name: str, values: metrics.Interval, condition: str = kind) -> Estimate:
        return Estimate(name=name, value=values[0], interval=values[1:], condition=condition)

    found = {
        "auc": figure("AUC", metrics.auc(ranking, level), f"{kind}; approximate"),
        "advantage": figure("Advantage", metrics.advantage(ranking, level)),
    }
    for fpr in (0.1, 0.01, 0.001):
        if fpr * len(ranking.non_members) >= 1 and counts.threshold is not None:
            found[f"tpr_at_fpr_{fpr}"] = figure(
                f"TPR at FPR {100 * fpr:g}%", metrics.tpr_at(fpr, ranking, level)
            )
    if independent:
        condition = "credible only: no guaranteed coverage"
        condition += "" if counts.threshold is None else ", and its threshold is not paid for"
        value = metrics.bayesian_epsilon(counts, delta, level)
        found["bayesian_epsilon"] = Estimate(
            name="Bayesian bound on epsilon", value=value, condition=condition
        )
    return found


def separations(declared: ClopperPearson, ranking: Ranking) -> dict[str, Estimate]:
    """Mu as the declared threshold shows it, and as the whole ROC does. They agree if the scores
    are Gaussian."""
    at_threshold = 0.0
    if declared.tpr != declared.fpr:
        at_threshold = float(special.ndtri(declared.tpr) - special.ndtri(declared.fpr))
    return {
        "mu_at_threshold": Estimate(
            name="Mu at the declared threshold", value=at_threshold, condition="an estimate"
        ),
        "mu_by_auc": Estimate(
            name="Mu by the AUC",
            value=auc.separation(max(ranking.auc, 0.5)),
            condition="an estimate",
        ),
    }
