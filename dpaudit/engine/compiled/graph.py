"""A network as the compiler reads it: a list of layers, each of which uses earlier ones."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

Sizes = tuple[int, ...]
OUTSIDE = -1
"""The position of a tap that falls in the padding."""


def per_axis(value: Any, axes: int) -> Sizes:
    """A size for each axis, from one for all or from one for each."""
    sizes = tuple(np.ravel(value).tolist())
    return sizes * (axes // len(sizes))


@dataclass(frozen=True)
class Window:
    """The geometry of a convolution or a pooling, with one entry for each axis of the image."""

    kernel: Sizes
    stride: Sizes
    padding: tuple[tuple[int, int], ...]
    dilation: Sizes

    @classmethod
    def of(cls, kernel: Sizes, stride: Any, padding: Any, dilation: Any) -> "Window":
        """The window that these arguments of torch's convolutions describe."""
        gaps = per_axis(dilation, len(kernel))
        if isinstance(padding, str):
            spans = [gap * (size - 1) for gap, size in zip(gaps, kernel, strict=True)]
            pads = [(s // 2, s - s // 2) if padding == "same" else (0, 0) for s in spans]
        else:
            pads = [(side, side) for side in per_axis(padding, len(kernel))]
        return cls(kernel, per_axis(stride, len(kernel)), tuple(pads), gaps)

    @classmethod
    def whole(cls, sides: Sizes) -> "Window":
        """One window over all of an image, which is what a linear layer has after flattening."""
        ones = (1,) * len(sides)
        return cls(sides, ones, ((0, 0),) * len(sides), ones)

    def sources(self, sides: Sizes) -> np.ndarray:
        """[positions, taps]: the input position that each tap reads for each output position."""
        if not sides:
            return np.zeros((1, 1), int)
        image = np.arange(math.prod(sides)).reshape(sides)
        spans = [gap * (size - 1) + 1 for size, gap in zip(self.kernel, self.dilation, strict=True)]
        padded = np.pad(image, self.padding, constant_values=OUTSIDE)
        windows = np.lib.stride_tricks.sliding_window_view(padded, spans)
        steps = tuple(slice(None, None, step) for step in (*self.stride, *self.dilation))
        return windows[steps].reshape(-1, math.prod(self.kernel))


@dataclass(frozen=True)
class Node:
    """One layer, whose output for a record has `channels` at each position of an image."""

    kind: Literal["input", "convolution", "norm", "max", "mean", "sum"]
    inputs: tuple[int, ...]
    """The places in the graph of the nodes that it reads."""
    channels: int
    sides: Sizes = ()
    window: Window | None = None
    weight: int | None = None
    """Where its weight starts among the parameters."""
    bias: int | None = None
    groups: int = 1
    epsilon: float = 0.0
    activation: Literal["relu", "tanh"] | None = None
    is_normalised: bool = False
    """For the logits: whether the module returns their log-softmax."""
    is_sparse: bool = False
    """For the input: whether so many of its values are zero that skipping them pays."""

    @property
    def positions(self) -> int:
        return math.prod(self.sides)


Graph = tuple[Node, ...]
"""The input comes first, and the logits last."""
