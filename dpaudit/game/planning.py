"""What an audit could show, and what it would cost, before it is run. All of it is estimated."""

import dataclasses
import math
import time

import numpy as np
from scipy import special

from dpaudit.core.curves import TradeoffCurve
from dpaudit.core.mixtures import Mixture
from dpaudit.core.profiles import bisect
from dpaudit.estimators import auc, claims
from dpaudit.recipes.experiment import Experiment

_MOST_MODELS = 10**9
_TRIAL_SECONDS = 1.0


def ideal_separation(curve: TradeoffCurve, linear: Mixture | None) -> float:
    """The Gaussian mu with the AUC of the best attack: on a linear loss where that is known."""

    area = (
        curve.auc
        if linear is None
        else float(linear.weights @ special.ndtr(linear.means / np.sqrt(2)))
    )
    return min(auc.separation(area), 16.0)


def models_needed(mu: float, curve: TradeoffCurve, level: float) -> int | None:
    """To refute `curve` with 80% power from Gaussian scores `mu` apart. None if no number would."""

    def enough(models: float) -> bool:
        side = math.ceil(min(models, _MOST_MODELS) / 2)
        return side > 1 and claims.detects(mu, curve, (side, side), level)

    return 2 * math.ceil(bisect(enough, 64.0, 0.01) / 2) if enough(_MOST_MODELS) else None


def seconds_per_model(experiment: Experiment) -> float:
    """On one core, from one block trained for part of the steps."""
    from dpaudit.game.blocks import Job

    job, steps, trial = Job.of(experiment), experiment.recipe.mechanism.steps, experiment.stops[0]
    job = dataclasses.replace(job, models=job.block_size, stops=[trial])
    job(0)  # The first call loads the compiled kernels.
    for trial in experiment.stops:
        began = time.perf_counter()
        dataclasses.replace(job, stops=[trial])(0)
        if (seconds := time.perf_counter() - began) > _TRIAL_SECONDS:
            break
    return seconds * steps / trial / job.block_size
