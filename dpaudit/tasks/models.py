"""The built-in models. Each takes the shape of one input and the number of classes."""

import itertools
import math
from collections.abc import Callable

from torch import Tensor, nn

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
    shape = _image(shape, "cnn", 4)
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


def convnet(shape: tuple[int, ...], classes: int, hidden: list[int]) -> nn.Module:
    """LeNet-5 with ReLU and max pooling: 62,006 parameters on CIFAR-10."""
    shape = _image(shape, "convnet", 16)
    features: list[nn.Module] = []
    for before, after in ((shape[0], 6), (6, 16)):
        features += [nn.Conv2d(before, after, 5), nn.ReLU(), nn.MaxPool2d(2)]
    head = mlp((16 * math.prod(side // 4 - 3 for side in shape[1:]),), classes, hidden).children()
    return nn.Sequential(nn.Flatten(), nn.Unflatten(1, shape), *features, nn.Flatten(), *head)


def resnet(shape: tuple[int, ...], classes: int, hidden: list[int]) -> nn.Module:
    """ResNet-18 with group norm: 11,181,642 parameters on CIFAR-10.

    It has a stage of two residual blocks for each of the widths `hidden`.
    """
    shape = _image(shape, "resnet", 4)
    if not hidden:
        raise AuditError("task.hidden: 'resnet' needs the width of at least one stage.")
    layers = [*_normed(shape[0], hidden[0], 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for stage, (before, after) in enumerate(itertools.pairwise([hidden[0], *hidden])):
        layers += [_Residual(before, after, 2 if stage else 1), _Residual(after, after, 1)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(hidden[-1], classes)
    return nn.Sequential(nn.Flatten(), nn.Unflatten(1, shape), *layers, *head)


class _Residual(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        first, second = _normed(before, after, 3, stride), _normed(after, after, 3, 1)
        self.body = nn.Sequential(*first, nn.ReLU(), *second)
        self.shortcut = nn.Sequential(*(_normed(before, after, 1, stride) if stride > 1 else ()))

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu()


def _normed(before: int, after: int, size: int, stride: int) -> list[nn.Module]:
    """A convolution and its norm, of up to 32 groups with at least two channels each if it can."""
    groups = max(n for n in range(1, 33) if after % n == 0 and (n == 1 or 2 * n <= after))
    convolution = nn.Conv2d(before, after, size, stride, size // 2, bias=False)
    return [convolution, nn.GroupNorm(groups, after)]


def _image(shape: tuple[int, ...], model: str, least: int) -> tuple[int, ...]:
    """An input's shape as channels, height and width. A flat one must be a square."""
    if len(shape) == 1 and math.isqrt(shape[0]) ** 2 == shape[0]:
        shape = (math.isqrt(shape[0]),) * 2
    shape = (1, *shape) if len(shape) == 2 else shape
    if len(shape) != 3 or min(shape[1:]) < least:
        raise AuditError(
            f"task.model: {model!r} needs images of at least {least} x {least} pixels, with the "
            f"channels first, but an input has the shape {shape}."
        )
    return shape


BUILT_IN: dict[str, Callable[[tuple[int, ...], int, list[int]], nn.Module]] = {
    "linear": linear,
    "mlp": mlp,
    "cnn": cnn,
    "convnet": convnet,
    "resnet": resnet,
}
