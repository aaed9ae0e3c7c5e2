"""The built-in models. Each takes the shape of one input and the number of classes."""

import itertools
import math
from collections.abc import Callable

from torch import nn

from dpaudit.core.errors import AuditError


def linear(shape: tuple[int, ...], classes: int, hidden: list[int]) -> nn.Module:
    """Softmax regression."""
    return mlp(shape, classes, [])


def mlp(shape: tuple[int, ...], classes: int, hidden: list[int]) -> nn.Module:
    """A multilayer perceptron with ReLU, whose hidden layers have the widths `hidden`."""
    layers: list[nn.Module] = [nn.Flatten()] if len(shape) > 1 else []
    for before, after in itertools.pairwise([math.prod(shape), *hidden, classes]):
        layers += [nn.Linear(before, after), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def cnn(shape: tuple[int, ...], classes: int, hidden: list[int]) -> nn.Module:
    """Two convolutions and two linear layers: 26,010 parameters on 28 x 28 pixels."""
    if len(shape) == 1 and math.isqrt(shape[0]) ** 2 == shape[0]:
        shape = (math.isqrt(shape[0]),) * 2
    shape = (1, *shape) if len(shape) == 2 else shape
    if len(shape) != 3 or min(shape[1:]) < 4:
        raise AuditError(f"task.model: 'cnn' needs images, but an input has the shape {shape}.")
    if min(shape[1:]) >= 28:
        first = nn.Conv2d(shape[0], 16, 8, 2, padding=3)
        second = nn.Conv2d(16, 32, 4, 2)
        features = [first, nn.ReLU(), nn.MaxPool2d(2, 1), second, nn.ReLU(), nn.MaxPool2d(2, 1)]
        sides = [(side // 2 - 5) // 2 for side in shape[1:]]
    else:
        first = nn.Conv2d(shape[0], 16, 3, 2, padding=1)
        second = nn.Conv2d(16, 32, 3, 2, padding=1)
        features = [first, nn.ReLU(), second, nn.ReLU()]
        sides = [math.ceil(side / 4) for side in shape[1:]]
    head = mlp((32 * math.prod(sides),), classes, hidden).children()
    return nn.Sequential(nn.Flatten(), nn.Unflatten(1, shape), *features, nn.Flatten(), *head)


BUILT_IN: dict[str, Callable[[tuple[int, ...], int, list[int]], nn.Module]] = {
    "linear": linear,
    "mlp": mlp,
    "cnn": cnn,
}
