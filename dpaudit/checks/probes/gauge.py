"""The gauge as a probe: identical records that push many weights, each along a secret sign."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpaudit.checks.probes.architectures import Pushed
from dpaudit.checks.probes.base import Probe, Trial
from dpaudit.core.events import GaussianEvent
from dpaudit.estimators.gauge import SHARPEST_SHIFT, Gauge

_NUMBERS = 2_000_000  # The per-record gradients of one batch that a step can afford.
_IN_A_BATCH = 8  # With fewer canaries in a step, the test's allowance for seeing them costs power.
_MOST_WEIGHTS = 1 << 20
_MARK, _OVERSIZE = 64, 1e4


@dataclass(frozen=True)
class GaugeProbe(Probe):
    name = "gauge"
    weight = 0.3
    description = "Identical oversized gradients, which push many weights along secret signs."

    gauge: Gauge

    @classmethod
    def sized(cls, event: GaussianEvent, records: int, runs: int) -> "GaugeProbe":
        """The probe with as many of the `records` as canaries as its per-record gradients allow."""

        def joining(weights: float) -> float:
            """The canaries in a step that give this many weights the sharpest shift."""
            return SHARPEST_SHIFT * event.noise_multiplier * math.sqrt(weights / event.steps)

        affordable = min(_NUMBERS / max(1, event.sample_rate * records), _MOST_WEIGHTS / 16)
        wanted = min(max(_IN_A_BATCH, joining(affordable)), joining(_MOST_WEIGHTS))
        gauge = Gauge.sized(max(1, min(records, round(wanted / event.sample_rate))), event)
        return cls(dataclasses.replace(gauge, weights=min(gauge.weights, _MOST_WEIGHTS), runs=runs))

    def run(self, trial: Trial) -> dict[str, Any]:
        signs = trial.rng.choice([-1.0, 1.0], self.gauge.weights)
        mark = trial.rng.permutation(np.resize([-1.0, 1.0], _MARK))
        model = Pushed(signs * _OVERSIZE / math.sqrt(len(signs)), mark)
        trained = trial.train(model, np.tile(1e3 * mark, (self.gauge.records, 1)))
        moved = trained.ours[0] - (0 if trained.start is None else trained.start)
        return {"along": (moved.ravel() * signs).astype(np.float32)}
