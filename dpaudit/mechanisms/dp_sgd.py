"""DP-SGD: clip each record's gradient, add Gaussian noise to the sum, and descend."""

from collections.abc import Iterator

from dpaudit.core import randomness
from dpaudit.core.training import Block, Clipping, Release
from dpaudit.mechanisms.batches import BatchMechanism
from dpaudit.mechanisms.optimizer import Sgd
from dpaudit.mechanisms.sampling import members


class DpSgd(Sgd, BatchMechanism):
    """Differentially private stochastic gradient descent."""

    name: str = "dp-sgd"

    def train(self, block: Block) -> Iterator[Release]:
        parameters = block.start.repeat(block.runs, 1)
        descend = self.descent(parameters, self.steps)
        divisor = self.divisor(len(block.shared))
        for step, batch in zip(range(block.stops[-1]), self.batches(block), strict=False):
            total = randomness.normal(
                block.private, parameters.shape, parameters, self.noise_multiplier * self.clip
            )
            for part in members(block, batch, step):
                part.records.add_gradients(
                    parameters, part.rows, Clipping(self.clip, part.weights), total
                )
            descend(step, total, divisor)
            if step + 1 in block.stops:
                yield Release(parameters.clone(), step + 1)
