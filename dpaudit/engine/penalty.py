"""A network whose every record's loss includes an L2 penalty on all the parameters."""

from torch import Tensor

from dpaudit.core.training import Clipping
from dpaudit.engine.network import Network


class Penalised:
    """A `Network` with the penalty `weight` |w|^2 / 2 in each record's loss.

    Losses keep the `fast` path. The penalty is clipped with each gradient, so `general`, which
    includes it, forms those in full.
    """

    def __init__(self, fast: Network, general: Network, weight: float) -> None:
        self.fast = fast
        self.general = general
        self.weight = weight
        self.layout = fast.layout
        self.path = fast.path

    def outputs(self, parameters: Tensor, inputs: Tensor) -> Tensor:
        return self.fast.outputs(parameters, inputs)

    def losses(self, parameters: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
        penalties = self.weight / 2 * parameters.square().sum(1, keepdim=True)
        return self.fast.losses(parameters, inputs, targets) + penalties

    def add_gradients(
        self, parameters: Tensor, inputs: Tensor, targets: Tensor, clipping: Clipping, total: Tensor
    ) -> None:
        self.general.add_gradients(parameters, inputs, targets, clipping, total)
