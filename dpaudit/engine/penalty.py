"""A network whose every record's loss includes an L2 penalty on all the parameters."""

from torch import Tensor

from dpaudit.core.training import Clipping
from dpaudit.engine.functional import Functional
from dpaudit.engine.network import Network


class Penalised:
    """Losses keep the fast path. Gradients do not, as the penalty is clipped with each of them."""

    def __init__(self, fast: Network, general: Functional) -> None:
        self.fast, self.general, self.layout, self.path = fast, general, fast.layout, fast.path

    def outputs(self, parameters: Tensor, inputs: Tensor) -> Tensor:
        return self.fast.outputs(parameters, inputs)

    def losses(self, parameters: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
        penalties = self.general.penalty / 2 * parameters.square().sum(1, keepdim=True)
        return self.fast.losses(parameters, inputs, targets).add_(penalties)

    def add_gradients(
        self, parameters: Tensor, inputs: Tensor, targets: Tensor, clipping: Clipping, total: Tensor
    ) -> None:
        self.general.add_gradients(parameters, inputs, targets, clipping, total)
