"""From an audit's trained runs to its evidence."""

import numpy as np

from dpaudit.core.errors import AuditError
from dpaudit.core.profiles import GaussianProfile
from dpaudit.estimators import auc
from dpaudit.estimators.fixed_threshold import FixedThreshold
from dpaudit.estimators.samples import sample_of
from dpaudit.execution.resume import Arrays
from dpaudit.game import weak_attacks
from dpaudit.game.blocks import Job
from dpaudit.mechanisms.plugin import Plugin
from dpaudit.mechanisms.zeroth_order import ZerothOrder
from dpaudit.recipes.experiment import Experiment
from dpaudit.recipes.recipe import General
from dpaudit.results.schema import GAUSSIAN_CONDITION, NOT_GAUSSIAN, Accuracy, Stop, Upper
from dpaudit.verdicts import metrics
from dpaudit.verdicts.claim import Claim
from dpaudit.verdicts.evidence import Evidence, nan_lowest
from dpaudit.verdicts.tests import AttackTest

_PREMISE_OF = {"steps": "steps", "clip": "sensitivity", "adjacency": "sensitivity"}
_PREMISE_OF |= dict.fromkeys(("sampling", "sample_rate", "batch_size"), "sampling")
_LITTLE = 0.65  # Of the accountant's separation. A steep canary on flat losses has 0.8.
_SATURATED = 8.0  # Beyond this separation, no AUC can be told from 1.
_ASSUMPTIONS = [
    "Each run is trained independently, and a fair coin decides whether it has the canary.",
    "The adversary knows the starting parameters, the other records and their batches, which all "
    "runs share.",
]
_OBSERVERS = {
    "final-model": "The attack sees only the final parameters.",
    "known-directions": "The attack sees the final parameters and, afterwards, every step's random "
    "directions. That is more than the final model reveals.",
    "transcript": "The attack sees the noisy sum of every step. This is another threat model than "
    "the final model's: it is the one that composition accountants assume.",
}
_ANYTIME = (
    "The audit analysed its scores at 250 models and at each doubling, and stopped at {models:,}. "
    "This analysis spends {weight:.1%} of each significance level, so the result holds however the "
    "stop was chosen."
)
_NO_REFERENCE = (
    "There is no correct version of the user's mechanism to compare with, so dpaudit does not know "
    "how strong the attack is on it. Finding no violation may mean correct training, or a weak "
    "attack on leaky training."
)
_TOO_SMALL = "It needs more models: `dpaudit plan` estimates how many."
_TOO_WEAK = (
    "The attack's measured separation is well below what the claim allows, so it needs a stronger "
    "adversary or more models."
)
_ADJACENCY = {
    "add-remove": "Neighbouring data sets differ by the canary's presence. Its absence leaves a "
    "zero in its place, so the divisor of the batch never changes.",
    "replace-one": "Neighbouring data sets differ by replacing the canary with its opposite.",
}


def _test(job: Job, runs: Arrays, stop: int, weight: float) -> AttackTest:
    """The attack on the models as they stood at the job's `stop`-th length of training."""
    scores, member = nan_lowest(runs["scores"][:, stop]), runs["member"]
    sample, threshold = sample_of(scores, member, job.strategy.copies), job.strategy.threshold
    if threshold is not None:
        sample = FixedThreshold(sample.ranking, threshold=threshold)
    return AttackTest(sample, scores, member, weight=weight)


def can_stop(general: General, job: Job, claim: Claim | None, runs: Arrays, weight: float) -> bool:
    """Whether an anytime audit can stop: the claim is refuted, or the bound precise enough."""
    test = _test(job, runs, -1, weight)
    if claim and test.p_value(claim) <= general.false_alarm:
        return True
    if general.precision is None:
        return False
    measured = auc.measured(test.sample.ranking) / job.strategy.copies
    bound = test.sample.mu_lower(weight * (1 - general.confidence))
    estimate, proven = (GaussianProfile(mu).epsilon(general.delta) for mu in (measured, bound))
    return estimate - proven <= general.precision


def evidence(experiment: Experiment, job: Job, runs: Arrays, weight: float) -> Evidence:
    """The evidence of `runs`, whose analysis may spend `weight` of each significance level."""
    recipe, first = experiment.recipe, runs["member"][:, 0]
    if first.all() or not first.any():
        raise AuditError(f"models: all {len(first)} coins fell the same way. Train more models.")
    tests = [_test(job, runs, stop, weight) for stop in range(len(job.stops))]
    trajectory = [
        _stop(experiment, steps, test) for steps, test in zip(job.stops, tests, strict=True)
    ]
    assumptions = [
        job.strategy.description,
        _OBSERVERS[experiment.threat_model],
        *_ASSUMPTIONS,
        *recipe.mechanism.assumptions(experiment),
        _ADJACENCY[recipe.mechanism.adjacency],
    ]
    if recipe.general.anytime:
        assumptions.append(_ANYTIME.format(models=len(first), weight=weight))
    why_weak = _why_weak(experiment, job, tests[-1])
    return Evidence(
        tests[-1:],
        experiment.threat_model,
        recipe.mechanism.adjacency,
        assumptions,
        unit=recipe.mechanism.event(experiment).unit,
        warnings=[*_warnings(job, len(first), recipe.general.models), *why_weak],
        read=[] if experiment.task.synthetic else experiment.task.split.private.read,
        findings=_findings(runs),
        premises=(premises := experiment.premises()),
        statuses={
            _PREMISE_OF[one.inspection.name]: "unsettled"
            for one in premises
            if one.inspection.name in _PREMISE_OF and not one.inspection.holds
        },
        tested=("noise",),
        if_too_small=_TOO_SMALL,
        if_too_weak=" ".join(why_weak) or _TOO_WEAK,
        upper=Upper.like(trajectory[-1]),
        accounting=experiment.accounting(),
        gaussian_condition=NOT_GAUSSIAN if job.strategy.not_gaussian else GAUSSIAN_CONDITION,
        accuracy=_accuracy(job, runs["accuracy"], first),
        trajectory=trajectory,
    )


def _stop(experiment: Experiment, steps: int, test: AttackTest) -> Stop:
    levels, upper = experiment.recipe.general, experiment.upper(steps)
    lower = metrics.lower_bounds(test.sample, levels, test.weight)
    attainable = test.attainable(experiment.accounting(steps), levels)
    return Stop(steps=steps, **dict(lower), **dict(upper), epsilon_attainable=attainable)


def _why_weak(experiment: Experiment, job: Job, test: AttackTest) -> list[str]:
    """The reason why an attack on zeroth-order training found little, if it did."""
    if not isinstance(job.mechanism, ZerothOrder):
        return []
    allowed = min(auc.separation(experiment.accounting().curve.auc), _SATURATED)
    measured = auc.measured(test.sample.ranking) / job.strategy.copies
    if measured >= _LITTLE * allowed:
        return []
    name = experiment.recipe.adversary.name
    return [weak_attacks.explanation(job, job.mechanism, measured / allowed, name)]


def _warnings(job: Job, models: int, allowed: int) -> list[str]:
    warnings = list(job.problem.warnings)
    if models < allowed < 2 * models:
        warnings.append(
            f"An anytime audit analyses its scores only at doublings, so it used {models:,} of the "
            f"{allowed:,} models allowed. The next analysis needs {2 * models:,}."
        )
    if isinstance(job.mechanism, Plugin):
        warnings.append(_NO_REFERENCE)
        if job.mechanism.has_own_claim and job.mechanism.sampling == "fixed":
            uses = job.schedule.insertions(job.mechanism.steps)
            warnings.append(
                f"With fixed batches the canary joined {uses:,} steps. If the claim assumes "
                "sampling or epochs, set mechanism.sampling to match."
            )
    if job.strategy.not_gaussian:
        warnings.append(job.strategy.not_gaussian)
    return warnings


def _findings(runs: Arrays) -> list[str]:
    diverged = ~runs["finite"] | np.isnan(runs["scores"][:, -1]).any(1)
    if not diverged.any():
        return []
    return [
        f"{diverged.sum()} of {len(diverged)} models ended with a parameter or score that is not "
        "finite. They were kept, and a NaN score ranks lowest."
    ]


def _accuracy(job: Job, accuracy: np.ndarray, member: np.ndarray) -> Accuracy | None:
    if job.problem.test is None or np.isnan(accuracy).any():
        return None
    return Accuracy(
        mean=accuracy.mean(),
        deviation=accuracy.std(),
        members=accuracy[member].mean(),
        non_members=accuracy[~member].mean(),
        held_out=job.problem.held_out,
        majority=int(job.problem.test.targets.bincount().max()) / len(job.problem.test),
    )
