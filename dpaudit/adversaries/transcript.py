"""An adversary who sees every step. It measures the accountant's own threat model."""

import functools
from typing import ClassVar

import numpy as np
from pydantic import Field

from dpaudit.adversaries.base import Setup, Strategy
from dpaudit.adversaries.dimension import SimulatedDimension
from dpaudit.core.training import ThreatModel
from dpaudit.mechanisms.dp_sgd import DpSgd


class Transcript(SimulatedDimension):
    """The simulated dimension, scored by the likelihood ratio of every step's noisy sum."""

    starter: ClassVar = {"mechanism.sampling": "poisson", "mechanism.noise_multiplier": 2.0}

    name: str = "transcript"
    canaries: int = Field(1, ge=1, le=1, description="always 1")

    @property
    def threat_model(self) -> ThreatModel:
        return "transcript"

    def bias(self, setup: Setup, order: np.ndarray, why: str) -> Strategy:
        from dpaudit.attacks import transcript

        mechanism, records = setup.mechanism, len(setup.problem.shared)
        assert isinstance(mechanism, DpSgd)  # No other offers this threat model.
        variance, size = max(mechanism.noise_multiplier**2, 1e-6), mechanism.divisor(records)
        ratio = functools.partial(transcript.scheduled, setup.schedule.joins)
        if mechanism.sampling == "poisson":
            ratio = functools.partial(transcript.poisson, size / records, variance)
        elif mechanism.sampling == "shuffle":
            ratio = functools.partial(transcript.shuffled, records // int(size), variance)
        elif mechanism.sampling == "balls-in-bins":
            times = mechanism.matrix.times
            ratio = functools.partial(
                transcript.binned, times, times(mechanism.participation()), variance
            )
        coordinate = int(order[0])
        return Strategy(
            super().bias(setup, order, why).canary,
            transcript.Transcript(coordinate, mechanism.clip, ratio),
            f"The canary is a crafted gradient along {setup.problem.layout.describe(coordinate)}, "
            f"{why}. The score is the likelihood ratio of every step's noisy sum there.",
        )
