"""From an audit's trained runs to its outcome."""

from typing import Any

import numpy as np

from dpaudit.core.errors import AuditError
from dpaudit.core.profiles import GaussianProfile
from dpaudit.estimators import auc
from dpaudit.estimators.fixed_threshold import FixedThreshold
from dpaudit.estimators.samples import Sample, sample_of
from dpaudit.game import verdict
from dpaudit.game.blocks import Job
from dpaudit.game.evidence import Evidence
from dpaudit.game.result import NOT_GAUSSIAN, Accuracy, Stop
from dpaudit.recipes.experiment import Experiment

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
    "The audit looked at its scores at 250 models and at each doubling, and stopped at {models:,}. "
    "This look spends {share:.1%} of each level, so the result holds however the stop was chosen."
)
_ADJACENCY = {
    "add-remove": "Neighbouring data sets differ by the canary's presence. Its absence leaves a "
    "zero in its place, so the divisor of the batch never changes.",
    "replace-one": "Neighbouring data sets differ by replacing the canary with its opposite.",
}


def ranked(runs: dict[str, np.ndarray]) -> np.ndarray:
    """The scores, with NaN lowest. Dropping a diverged run could depend on its membership."""
    return np.where(np.isnan(runs["scores"]), -np.inf, runs["scores"])


def _sample(job: Job, scores: np.ndarray, member: np.ndarray) -> Sample:
    sample, threshold = sample_of(scores, member, job.strategy.copies), job.strategy.threshold
    return sample if threshold is None else FixedThreshold(sample.ranking, threshold=threshold)


def settled(
    experiment: Experiment,
    job: Job,
    claim: verdict.Claim,
    runs: dict[str, np.ndarray],
    share: float,
) -> bool:
    """Whether an anytime audit can stop: the claim is refuted, or the bound precise enough."""
    general, sample = experiment.recipe.general, _sample(job, ranked(runs)[:, -1], runs["member"])
    if sample.p_value(sample.tested(claim.curve)) <= share * general.false_alarm:
        return True
    if general.precision is None:
        return False
    measured = auc.separation(max(sample.ranking.auc, 0.5)) / job.strategy.copies
    bound = sample.mu_lower(share * (1 - general.confidence))
    estimate, proven = (GaussianProfile(mu).epsilon(general.delta) for mu in (measured, bound))
    return estimate - proven <= general.precision


def assess(
    experiment: Experiment,
    job: Job,
    claim: verdict.Claim,
    runs: dict[str, np.ndarray],
    context: dict[str, Any],
    share: float,
) -> Evidence:
    """`share` is the part of each level that this look at the runs may spend."""
    recipe, member = experiment.recipe, runs["member"]
    if member[:, 0].all() or not member[:, 0].any():
        raise AuditError(f"models: all {len(member)} coins fell the same way. Train more models.")
    scores, findings = ranked(runs), []
    if diverged := int((~runs["finite"] | np.isnan(runs["scores"][:, -1]).any(1)).sum()):
        findings.append(
            f"{diverged} of {len(member)} models ended with a parameter or score that is not "
            "finite. They were kept, and a NaN score ranks lowest."
        )
    samples = [_sample(job, scores[:, i], member) for i in range(len(job.stops))]
    uppers = [experiment.upper(steps) for steps in job.stops]
    trajectory = [
        Stop(steps=steps, **dict(verdict.lower_bounds(r, recipe.general, share)), **dict(upper))
        for steps, r, upper in zip(job.stops, samples, uppers, strict=True)
    ]
    warnings = list(job.problem.warnings)
    if len(member) < recipe.general.models < 2 * len(member):
        warnings.append(
            f"An anytime audit looks only at doublings, so it used {len(member):,} of the "
            f"{recipe.general.models:,} models allowed. The next look needs {2 * len(member):,}."
        )
    if job.strategy.not_gaussian:
        warnings.append(job.strategy.not_gaussian)
        context = context | {"epsilon_gaussian_condition": NOT_GAUSSIAN}
    outcome = verdict.judge(
        samples[-1],
        recipe.general,
        claim,
        uppers[-1],
        share,
        adjacency=recipe.mechanism.adjacency,
        threat_model=experiment.threat_model,
        assumptions=[
            job.strategy.description,
            _OBSERVERS[experiment.threat_model],
            *_ASSUMPTIONS,
            *recipe.mechanism.assumptions(experiment),
            _ADJACENCY[recipe.mechanism.adjacency],
            *[_ANYTIME.format(models=len(member), share=share)] * recipe.general.anytime,
        ],
        warnings=warnings,
        findings=findings,
        accuracy=_accuracy(job, runs["accuracy"], member[:, 0]),
        trajectory=trajectory,
        recipe=recipe.as_dict(),
        **context,
    )
    return Evidence.of(outcome, scores[:, -1], member, samples[-1].tested(claim.curve))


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
