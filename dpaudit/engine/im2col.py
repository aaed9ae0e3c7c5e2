"""im2col: an image's overlapping windows, copied out so that a convolution is one product."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpaudit.engine.compiled.im2col import mover

Sizes = tuple[int, ...]


class Im2Col(torch.autograd.Function):
    """The windows [N, *sides, *kernel, channels] of images [N, *size, channels].

    On a CPU, torch copies and adds such short pieces several times more slowly than the compiled
    loops.
    """

    @staticmethod
    def forward(context: Any, images: Tensor, *geometry: Sizes) -> Tensor:
        context.shape = images.shape
        context.geometry = geometry
        view = _view(images, *geometry)
        if not _compiled(images):
            return view.clone(memory_format=torch.contiguous_format)
        windows = images.new_empty(view.shape)
        _move(images.detach().contiguous(), windows, geometry, back=False)
        return windows

    @staticmethod
    def backward(context: Any, *errors: Tensor) -> Any:
        total = errors[0].new_zeros(context.shape)
        if _compiled(total):
            _move(total, errors[0].contiguous(), context.geometry, back=True)
        else:  # One place of the kernel at a time, so that no two sums meet.
            view = _view(total, *context.geometry)
            for place in np.ndindex(*context.geometry[0]):
                view[..., *place, :] += errors[0][..., *place, :]
        return total, None, None, None


def _move(images: Tensor, windows: Tensor, geometry: tuple[Sizes, ...], back: bool) -> None:
    starts = _starts(images.shape[1:], *geometry)
    move, size = mover(windows[0].numel() // len(starts), back), images[0].numel()
    move(images.numpy(), len(images), size, starts, len(starts), windows.numpy())


def _compiled(images: Tensor) -> bool:
    return images.is_cpu and images.dtype == torch.float32


def _view(images: Tensor, size: Sizes, stride: Sizes, dilation: Sizes) -> Tensor:
    for axis, (length, step, gap) in enumerate(zip(size, stride, dilation, strict=True)):
        images = images.unfold(1 + axis, gap * (length - 1) + 1, step)[..., ::gap]
    return images.movedim(1 + len(size), -1)


@functools.lru_cache(maxsize=256)
def _starts(shape: Sizes, size: Sizes, stride: Sizes, dilation: Sizes) -> np.ndarray:
    """Where in a flat image each unbroken piece of the windows begins."""
    places = _view(torch.arange(math.prod(shape)).view(1, *shape), size, stride, dilation)[..., 0]
    return (places[..., 0] if dilation[-1] == 1 else places).flatten().contiguous().numpy()
