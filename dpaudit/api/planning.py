"""`plan`: how large an audit must be, and how long it will take."""

import datetime
from collections.abc import Mapping
from typing import Any

import loky

from dpaudit import accountants
from dpaudit.api.results import AsText
from dpaudit.core.errors import AuditError
from dpaudit.core.rounding import down, up
from dpaudit.estimators import alpha_spending, claims, tail
from dpaudit.game import planning
from dpaudit.game.result import FORMAT, Record
from dpaudit.recipes import loading
from dpaudit.recipes.experiment import Experiment
from dpaudit.reports import text
from dpaudit.tasks.settings import Supplied


class Plan(AsText, Record):
    """Estimates for an attack as strong as the theory allows. A weaker one needs more models."""

    format: int = FORMAT
    verdict: None = None
    noise_ratio: float
    models_needed: int | None
    """To catch `noise_ratio` of the claimed noise with 80% power. None if no number would."""
    models: int
    """The recipe's budget, which the remaining fields are for."""
    detectable_noise_ratio: float
    epsilon_ceiling: float
    """The most that `epsilon_lower` could be."""
    epsilon_claimed: float
    seconds: float | None
    seconds_needed: float | None
    workers: int

    def __str__(self) -> str:
        def lasting(seconds: float | None) -> str:
            shown = datetime.timedelta(seconds=round(min(seconds or 0, 1e12)))
            return "" if seconds is None else f"about {shown} of training on {self.workers} cores"

        needed = "no number" if self.models_needed is None else f"{self.models_needed:,}"
        rows = [
            ("Claimed epsilon", up(self.epsilon_claimed), ""),
            (
                f"Models to expose {self.noise_ratio:.0%} of the noise",
                needed,
                lasting(self.seconds_needed),
            ),
            ("Models in the recipe", f"{self.models:,}", lasting(self.seconds)),
            (
                "  would expose",
                f"{self.detectable_noise_ratio:.0%}",
                "of the claimed noise, or less",
            ),
            (
                "  could certify at most",
                down(self.epsilon_ceiling),
                "as epsilon, with a perfect attack",
            ),
        ]
        caveat = "Estimates, at 80% power, for an ideal attack. A weaker one needs more models."
        return f"{text.table(rows)}\n\n{caveat}"


def plan(
    recipe: loading.Source = None,
    settings: Mapping[str, Any] | None = None,
    *,
    noise_ratio: float = 0.75,
    trial: bool = True,
    model: Any = None,
    data: Any = None,
    workers: int | None = None,
) -> Plan:
    """Size an audit before running it.

    Args:
        recipe, settings, model, data, workers: As for `run`, without a sweep.
        noise_ratio: The shortfall to expose, as a share of the claimed noise.
        trial: Whether to train for a few seconds to estimate the time.
    """
    if not 0 < noise_ratio < 1:
        raise AuditError(f"noise_ratio: should be between 0 and 1 (got {noise_ratio}).")
    supplied = Supplied(model, data)
    grid = loading.load(recipe, {**(settings or {}), **supplied.markers})
    if grid.is_sweep:
        raise AuditError("sweep: plan one point at a time: --set each swept key, and case=NAME.")
    experiment = Experiment.of(grid.recipes[0], supplied).checked()
    general, claim, mechanism = (
        experiment.recipe.general,
        experiment.claim(),
        experiment.recipe.mechanism,
    )
    if not 0 < claim.noise_ratio < float("inf"):
        raise AuditError(f"mechanism.{mechanism.noise_key}: there is no noise to fall short of.")
    claimed_noise, cores = mechanism.noise / claim.noise_ratio, workers or loky.cpu_count()
    models, share = (
        list(alpha_spending.interim_analyses(general.models))[-1]
        if general.anytime
        else (general.models, 1.0)
    )
    level, sizes = share * general.false_alarm, (models // 2, models - models // 2)

    def separation(ratio: float) -> float:
        short = mechanism.with_noise(ratio * claimed_noise)
        return planning.ideal_separation(
            accountants.account(short.event(experiment), general.delta).curve,
            short.on_linear_loss(experiment),
        )

    needed = planning.models_needed(separation(noise_ratio), claim.curve, level)
    each = planning.seconds_per_model(experiment) / cores if trial else None
    return Plan(
        noise_ratio=noise_ratio,
        models_needed=needed,
        models=models,
        detectable_noise_ratio=min(
            1.0, separation(1.0) / claims.detectable_separation(claim.curve, sizes, level)
        ),
        epsilon_ceiling=tail.epsilon_lower(
            tail.perfect_counts(sizes), general.delta, share * (1 - general.confidence)
        ),
        epsilon_claimed=claim.record.epsilon,
        seconds=each and each * models,
        seconds_needed=each and needed and each * needed,
        workers=cores,
    )
