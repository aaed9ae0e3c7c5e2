"""What an audit could show, and what it would cost, before it is run. All of it is estimated."""

import math
from collections.abc import Mapping
from typing import Any

import loky
import numpy as np
from scipy import special

from dpaudit.core import imports
from dpaudit.core.curves import TradeoffCurve
from dpaudit.core.errors import AuditError
from dpaudit.core.mixtures import Mixture
from dpaudit.estimators import alpha_spending, auc, claims, tail
from dpaudit.estimators.search import PERFECT_MU
from dpaudit.execution.options import Execution
from dpaudit.execution.progress import waiting
from dpaudit.mechanisms.plugin import Plugin
from dpaudit.recipes import loading
from dpaudit.recipes.experiment import Experiment
from dpaudit.results.schema import Sizing
from dpaudit.tasks.settings import Supplied


def size(
    recipe: loading.RecipeSource,
    settings: Mapping[str, Any] | None,
    supplied: Supplied,
    noise_ratio: float,
    trial: bool,
    execution: Execution,
) -> Sizing:
    """Estimate the models that expose `noise_ratio` of the noise, and with `trial` the time."""
    if not 0 < noise_ratio < 1:
        raise AuditError(f"noise_ratio: should be between 0 and 1 (got {noise_ratio}).")
    grid = loading.load(recipe, {**(settings or {}), **supplied.markers}, supplied.mechanism)
    if grid.cases or grid.sweep:
        raise AuditError("sweep: plan one point at a time: --set each swept key, and case=NAME.")
    ahead = imports.meanwhile(*["torch"] * trial)
    with waiting("Reading the data and accounting for the claim", execution.progress), ahead:
        experiment = Experiment.of(grid.recipes[0], supplied, is_trial=True).checked()
    general, mechanism = experiment.recipe.general, experiment.recipe.mechanism
    if (claim := experiment.claim()) is None:
        raise AuditError(f"claim: {mechanism.name} makes no claim, so there is none to plan for.")
    if not 0 < claim.noise_ratio < math.inf:
        raise AuditError(f"mechanism.{mechanism.noise_key}: there is no noise to fall short of.")
    claimed_noise, cores = (
        mechanism.noise / claim.noise_ratio,
        execution.workers or loky.cpu_count(),
    )
    models, weight = general.models, 1.0
    if general.anytime:
        *_, (models, weight) = alpha_spending.interim_analyses(general.models)
    significance, sizes = weight * general.false_alarm, (models // 2, models - models // 2)

    def separation(ratio: float) -> float:
        short = mechanism.with_noise(ratio * claimed_noise)
        curve = experiment.curve_of(short)
        if not isinstance(short, Plugin):
            assert curve is not None
            return _ideal_separation(curve, short.on_linear_loss(experiment))
        allowed = _ideal_separation(curve, None) if curve else claim.separation() / ratio
        linear = short.as_dp_sgd(experiment)
        return min(allowed, _ideal_separation(claim.curve, linear)) if linear else allowed

    needed = claims.models_needed(separation(noise_ratio), claim.curve, significance)
    each = None
    if trial:
        from dpaudit.game import timing  # It imports torch.

        each = timing.seconds_per_model(experiment, execution.progress) / cores
    detectable = claims.detectable_separation(claim.curve, sizes, significance)
    return Sizing(
        noise_ratio=noise_ratio,
        models_needed=needed,
        models=models,
        detectable_noise_ratio=min(1.0, separation(1.0) / detectable),
        epsilon_ceiling=tail.epsilon_lower(
            tail.perfect_counts(sizes), general.delta, weight * (1 - general.confidence)
        ),
        epsilon_claimed=claim.summary.epsilon,
        seconds=each and each * models,
        seconds_needed=each and needed and each * needed,
        workers=cores,
    )


def _ideal_separation(curve: TradeoffCurve, linear: Mixture | None) -> float:
    """The Gaussian mu with the AUC of the best attack: on a linear loss where that is known."""
    area = (
        curve.auc
        if linear is None
        else float(linear.weights @ special.ndtr(linear.means / np.sqrt(2)))
    )
    return min(auc.separation(area), PERFECT_MU)
