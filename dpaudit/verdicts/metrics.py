"""The figures of a result: its lower bounds, and the labelled estimates that stand beside them."""

import math
from dataclasses import dataclass, field, replace

from scipy import special

from dpaudit import accountants
from dpaudit.core.events import GaussianEvent
from dpaudit.core.profiles import GaussianProfile
from dpaudit.estimators import auc, clopper_pearson, metrics, one_run
from dpaudit.estimators.apparent_noise import ApparentNoise
from dpaudit.estimators.clopper_pearson import ClopperPearson
from dpaudit.estimators.fixed_threshold import FixedThreshold
from dpaudit.estimators.one_run import Guesses
from dpaudit.estimators.ranks import TIE_RISK, Ranking
from dpaudit.estimators.samples import ManyCanaries, Sample
from dpaudit.results.schema import Estimate, Lower
from dpaudit.verdicts.claim import Levels

_NO_BOUNDS = Lower(
    epsilon_lower=0, epsilon_clopper_pearson=0, mu_lower=0, epsilon_gaussian=0, epsilon_ceiling=0
)


@dataclass(frozen=True)
class Figures:
    """The part of a result that one test gives. The defaults are for a test that has no scores."""

    models: int
    lower: Lower = _NO_BOUNDS
    clopper_pearson: ClopperPearson = field(
        default_factory=lambda: clopper_pearson.from_counts(0, 0, (0, 0), 0.0, 0.5)
    )
    auc: float | None = None
    canaries: int = 0
    members: int = 0
    non_members: int = 0
    estimates: dict[str, Estimate] = field(default_factory=dict)

    def without_bounds(self) -> "Figures":
        """The attack's own figures, for the records of one model that no known coin split."""
        kept = {key: one for key, one in self.estimates.items() if not key.endswith("epsilon")}
        bare = Figures(1, canaries=self.members + self.non_members, estimates=kept)
        return replace(bare, auc=self.auc, members=self.members, non_members=self.non_members)


def of_scores(sample: Sample, levels: Levels, weight: float) -> Figures:
    significance, sizes = weight * (1 - levels.confidence), sample.ranking.sizes
    classical = sample.classical(levels.delta, significance)
    return Figures(
        sample.runs,
        lower_bounds(sample, levels, weight),
        classical,
        sample.ranking.auc,
        sum(sizes) // sample.runs,
        *sizes,
        _of_attack(sample, classical, levels.delta, significance),
    )


def of_guesses(found: Guesses, levels: Levels, weight: float) -> Figures:
    delta, significance = levels.delta, weight * (1 - levels.confidence)
    mu = one_run.mahloujifar([found], significance)
    lower = Lower(
        epsilon_lower=one_run.steinke([found], delta, significance),
        epsilon_clopper_pearson=0,
        mu_lower=mu,
        epsilon_gaussian=GaussianProfile(mu).epsilon_from_below(delta),
        epsilon_ceiling=one_run.steinke([found.perfect], delta, significance),
    )
    estimates = _xiang([found], delta, significance)
    return Figures(1, lower, canaries=found.canaries, estimates=estimates)


def lower_bounds(sample: Sample, levels: Levels, weight: float) -> Lower:
    """The bounds that `sample` proves with the part `weight` of the significance level."""
    delta, significance = levels.delta, weight * (1 - levels.confidence)
    mu = sample.mu_lower(significance)
    return Lower(
        epsilon_lower=sample.epsilon_lower(delta, significance),
        epsilon_clopper_pearson=sample.classical(delta, significance).epsilon,
        mu_lower=mu,
        epsilon_gaussian=GaussianProfile(mu).epsilon_from_below(delta),
        epsilon_ceiling=sample.epsilon_ceiling(delta, significance),
    )


def _of_attack(
    sample: Sample, counts: ClopperPearson, delta: float, significance: float
) -> dict[str, Estimate]:
    """The usual metrics of a membership inference attack, each with its interval or condition."""
    ranking = sample.ranking
    independent = sum(ranking.sizes) == sample.runs
    kind = "an estimate" if independent else "an estimate; the interval assumes independent scores"

    def figure(name: str, values: metrics.Interval, condition: str = kind) -> Estimate:
        return Estimate(name=name, value=values[0], interval=values[1:], condition=condition)

    found = _separations(counts, ranking) if isinstance(sample, FixedThreshold) else {}
    found["auc"] = figure("AUC", metrics.auc(ranking, significance), f"{kind}; approximate")
    found["advantage"] = figure("Advantage", metrics.advantage(ranking, significance))
    for fpr in (0.1, 0.01, 0.001):
        if fpr * len(ranking.non_members) >= 1 and counts.threshold is not None:
            found[f"tpr_at_fpr_{fpr}"] = figure(
                f"TPR at FPR {100 * fpr:g}%", metrics.tpr_at(fpr, ranking, significance)
            )
    # With copies of the canary, this figure would be the group's and not one record's.
    if independent and getattr(sample, "copies", 1) == 1:
        condition = "credible only: no guaranteed coverage"
        if counts.threshold is not None:
            condition += ", and not corrected for its threshold"
        found["bayesian_epsilon"] = Estimate(
            name="Bayesian bound on epsilon",
            value=metrics.bayesian_epsilon(counts, delta, significance),
            condition=condition,
        )
    return found


def _separations(fixed: ClopperPearson, ranking: Ranking) -> dict[str, Estimate]:
    """Mu at a fixed threshold, and over the whole ROC. They agree if the scores are Gaussian."""
    at_threshold = 0.0
    if fixed.tpr != fixed.fpr:
        at_threshold = float(special.ndtri(fixed.tpr) - special.ndtri(fixed.fpr))
    return {
        "mu_at_threshold": Estimate(
            name="Mu at the declared threshold", value=at_threshold, condition="an estimate"
        ),
        "mu_by_auc": Estimate(
            name="Mu by the AUC",
            value=auc.measured(ranking),
            condition="an estimate",
        ),
    }


def of_one_run(sample: ManyCanaries, levels: Levels) -> dict[str, Estimate]:
    """The epsilon of Xiang et al., from the canaries of one model."""
    return _xiang(
        sample.pooled_at_both_ends, levels.delta, (1 - levels.confidence) * (1 - TIE_RISK)
    )


def _xiang(found: list[Guesses], delta: float, significance: float) -> dict[str, Estimate]:
    return {
        "xiang_epsilon": Estimate(
            name="Epsilon by Xiang et al.",
            value=GaussianProfile(one_run.xiang(found, significance)).epsilon_from_below(delta),
            condition="a lower bound only if the canaries are independent Gaussian channels",
        )
    }


def of_apparent_noise(
    noise: ApparentNoise, event: GaussianEvent, levels: Levels
) -> dict[str, Estimate]:
    """The epsilon of the run `event`, with the noise that it appears to have."""
    if noise.value is None:
        return {}

    def epsilon(multiplier: float) -> float:
        if math.isinf(multiplier):
            return 0.0
        return accountants.quick_epsilon(replace(event, noise_multiplier=multiplier), levels.delta)

    least, most = noise.interval(1 - levels.confidence)
    return {
        "epsilon_at_apparent_noise": Estimate(
            name="Epsilon at that noise",
            value=epsilon(noise.value),
            interval=(epsilon(most), epsilon(least)),
            condition="not a bound; only if the training is Poisson DP-SGD in all else",
        )
    }


def of_cosines(sample: ManyCanaries, levels: Levels) -> dict[str, Estimate]:
    """The epsilon of Andrew et al., for scores that are the canaries' own weights."""
    mu = one_run.cosine_estimate(sample.scores[sample.member], sample.scores[~sample.member])
    return {
        "cosine_epsilon": Estimate(
            name="Epsilon by cosines",
            value=GaussianProfile(mu).epsilon(levels.delta),
            condition="an estimate from a Gaussian fit, not a bound",
        )
    }
