"""The privacy of a user with several records, under training that samples and clips each record.

In one step, the user moves the sum by at most one clip norm for each sampled record. That number is
binomial, so a mixture of Gaussians dominates the step. dp-accounting gives its privacy loss.
"""

import functools
from typing import Any

import numpy as np

from dpaudit.accountants import pld
from dpaudit.core.errors import Refusal
from dpaudit.core.events import GaussianEvent, UnitEvent
from dpaudit.core.profiles import GaussianProfile

_NEGLECTED = 1e-16
_MOST_COMPONENTS, _POINTS = 200, 4000


def unamplified(event: UnitEvent, delta: float) -> GaussianProfile:
    """The profile if all the user's records joined every step."""
    return GaussianProfile(event.records * event.each.unamplified_mu)


def mixture(event: UnitEvent, delta: float) -> pld.PldProfile:
    each = event.each
    if each.adjacency != "add-remove" or not 0 < each.sample_rate < 1 or not each.steps:
        raise Refusal("it needs sampled steps, and add-remove neighbours")
    if not 0.1 <= each.noise_multiplier <= 1e4:
        raise Refusal("the privacy loss does not fit a grid at this noise")
    from scipy import stats  # It is slow to import.

    law = stats.binom(event.records, each.sample_rate)
    counts = np.arange(min(event.records, _MOST_COMPONENTS) + 1)
    counts = counts[: np.searchsorted(-law.sf(counts), -_NEGLECTED) + 1]
    if law.sf(counts[-1]) > _NEGLECTED:
        raise Refusal("too many of the user's records can be in one batch")
    shift = counts[-1] / each.noise_multiplier
    typical = event.records * each.sample_rate / each.noise_multiplier
    spacing = max(min(typical / 10, 0.01), shift * 10 / _POINTS / 10)
    profile = pld.on_grid([each], spacing, functools.partial(_one_step, law.pmf(counts)))
    # The counts that were left out are as good as a total loss of privacy.
    return pld.PldProfile(profile.directions, profile.slack + each.steps * _NEGLECTED)


def _one_step(chances: np.ndarray, event: GaussianEvent, spacing: float) -> list[Any]:
    from dp_accounting.pld import privacy_loss_distribution

    return pld.directions(
        privacy_loss_distribution.from_mixture_gaussian_mechanism(
            event.noise_multiplier,
            np.arange(len(chances), dtype=float),
            chances / chances.sum(),
            value_discretization_interval=spacing,
        )
    )
