"""The Gaussian noise on a mechanism's clipped sums, as training and accounting both see it."""

from dataclasses import dataclass

from dpaudit.core.events import Adjacency, GaussianEvent
from dpaudit.mechanisms.strategies import NoiseFilter, StrategyMatrix


@dataclass(frozen=True)
class Noise:
    """Noise of `multiplier` clip norms in each step, to hide a record under `adjacency`."""

    multiplier: float
    adjacency: Adjacency
    matrix: StrategyMatrix | None = None
    """The strategy matrix C that correlates the steps' noise, if it has one."""
    strategy: str = "identity"
    """That matrix's name."""

    @property
    def buffers(self) -> int:
        """How many tensors of the parameters' size its filter keeps."""
        return 0 if self.matrix is None else self.matrix.buffers

    def noise_filter(self) -> NoiseFilter:
        """A fresh filter for one block's runs, to be called once in each step."""
        if self.matrix is None:
            return lambda noise: noise
        return self.matrix.noise_filter()

    def composed(self, steps: int, sample_rate: float = 1.0) -> GaussianEvent:
        """The event of `steps` Gaussian mechanisms. It holds for independent noise only."""
        assert self.matrix is None
        return GaussianEvent(self.multiplier, steps, sample_rate, self.adjacency)
