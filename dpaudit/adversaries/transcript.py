"""An adversary who sees every step. It measures the accountant's own threat model."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import Field

from dpaudit.accountants.certified.pairs import MinSep
from dpaudit.adversaries.base import Setup, Strategy
from dpaudit.adversaries.dimension import SimulatedDimension, names
from dpaudit.core.errors import AuditError
from dpaudit.mechanisms.dp_sgd import DpSgd
from dpaudit.mechanisms.noise import Noise
from dpaudit.mechanisms.samplers import FixedSampling, PoissonSampling, ShuffleSampling
from dpaudit.mechanisms.separated import BallsInBinsSampling, MinSepSampling, RandomAllocation

if TYPE_CHECKING:
    from dpaudit.attacks.transcript import Ratio


class Transcript(SimulatedDimension):
    """The simulated dimension, scored by the likelihood ratio of every step's noisy sum."""

    starter: ClassVar = {"mechanism.sampling": "poisson", "mechanism.noise_multiplier": 2.0}
    threat_model: ClassVar = "transcript"

    name: str = "transcript"
    canaries: int = Field(1, ge=1, le=1, description="always 1")

    def bias(self, setup: Setup, order: np.ndarray, why: str) -> Strategy:
        from dpaudit.attacks import transcript

        mechanism = setup.mechanism
        assert isinstance(mechanism, DpSgd)  # No other offers this threat model.
        ratio = _likelihood_ratio(mechanism, setup)
        coordinates = self.coordinates(setup, order)
        return Strategy(
            super().bias(setup, order, why).canary,
            transcript.Transcript(coordinates[:, 0], mechanism.clip, ratio),
            f"The canary is a crafted gradient along {names(setup, coordinates)}, "
            f"{why}. The score is the likelihood ratio of every step's noisy sum there.",
        )


def _likelihood_ratio(mechanism: DpSgd, setup: Setup) -> Ratio:
    """The log-likelihood ratio of a transcript, which depends on the type of the sampler."""
    from dpaudit.attacks import transcript

    records = len(setup.problem.shared)
    variance = max(mechanism.noise_multiplier**2, 1e-6)
    match sampler := mechanism.sampler:
        case FixedSampling():
            return functools.partial(transcript.scheduled, setup.schedule.joins)
        case PoissonSampling():
            rate = sampler.expected_batch_size(records) / records
            return functools.partial(transcript.poisson, rate, variance)
        case ShuffleSampling():
            batches = sampler.batches_per_epoch(records)
            return functools.partial(transcript.shuffled, batches, variance)
        case RandomAllocation():
            return functools.partial(transcript.shuffled, sampler.bins, variance)
        case BallsInBinsSampling():
            times = mechanism.matrix.times
            means = times(sampler.participation(mechanism.steps))
            return functools.partial(transcript.binned, times, means, variance)
        case MinSepSampling():
            noise = replace(mechanism.step_noise, multiplier=math.sqrt(variance))
            return functools.partial(_min_sep_ratio, sampler, noise, records)
    raise AuditError(f"mechanism.sampling: 'transcript' has no attack on {sampler.name!r}.")


def _min_sep_ratio(
    sampler: MinSepSampling, noise: Noise, records: int, sums: np.ndarray
) -> np.ndarray:
    assert noise.matrix is not None
    pair = MinSep(sampler.event_among(records, noise, len(sums)))
    return pair.losses(noise.matrix.times(sums) / noise.multiplier)
