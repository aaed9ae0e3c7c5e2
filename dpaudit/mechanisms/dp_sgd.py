"""DP-SGD: clip each record's gradient, add Gaussian noise to the sum, and descend."""

import math
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
from scipy import special

from dpaudit.core.mixtures import Mixture
from dpaudit.core.training import Block, Clipping, Release, TaskInfo
from dpaudit.engine import gaussian_noise
from dpaudit.mechanisms.bins import BINS, BinsMechanism
from dpaudit.mechanisms.optimizer import Sgd
from dpaudit.mechanisms.sampling import members


class DpSgd(Sgd, BinsMechanism):
    """Differentially private stochastic gradient descent, with independent or correlated noise."""

    threat_models: ClassVar = ("final-model", "transcript")

    name: str = "dp-sgd"

    def train(self, block: Block) -> Iterator[Release]:
        parameters, transcript = block.start.repeat(block.runs, 1), []
        descend, divisor = self.descent(parameters, self.steps), self.divisor(len(block.shared))
        correlate = self.matrix.stream() if self.sampling == BINS else lambda noise: noise
        deviation = self.noise_multiplier * self.clip
        for step, batch in zip(range(block.stops[-1]), self.batches(block), strict=False):
            total = correlate(
                gaussian_noise.normal(block.private, parameters.shape, parameters, deviation)
            )
            for part in members(block, batch, step):
                part.records.add_gradients(
                    parameters, part.rows, Clipping(self.clip, part.weights), total
                )
            if block.threat_model == "transcript":
                transcript.append(total.clone())
            descend(step, total, divisor)
            if step + 1 in block.stops:
                yield Release(parameters.clone(), step + 1, transcript=tuple(transcript) or None)

    def footprint(self, facts: TaskInfo, width: int) -> int:
        kept = self.steps * facts.dimension if facts.threat_model == "transcript" else 0
        return super().footprint(facts, width) + kept

    def on_linear_loss(self, facts: TaskInfo) -> Mixture | None:
        """The final model is then a weighted sum of the steps' noisy sums."""
        if not 1e-2 < self.noise_multiplier < 1e100 or self.adjacency != "add-remove":
            return None
        if self.sampling == BINS:
            weights = self.influence(self.steps, self.matrix.steps)
            means = np.abs(weights @ self.participation()) / self.matrix.noise_in(weights)
            return Mixture(means / self.noise_multiplier, np.full(self.bins, 1 / self.bins))
        rate = self.divisor(facts.records) / facts.records
        if self.sampling != "poisson" or rate == 1 or not self.is_plain:
            return None
        steps, reach = self.steps, 12 * math.sqrt(self.steps * rate) + 12
        uses = np.arange(
            max(0, int(steps * rate - reach)), min(steps, int(steps * rate + reach)) + 1
        )
        logs = uses * special.logit(rate) - special.betaln(uses + 1, steps - uses + 1)
        return Mixture(uses / (self.noise_multiplier * math.sqrt(steps)), special.softmax(logs))
