"""The loops of im2col: copying an image's windows out, and adding their errors back."""

import numpy as np

from dpaudit.engine.compiled.kernels import kernel


@kernel
def gather(images: np.ndarray, starts: np.ndarray, out: np.ndarray) -> None:
    """Copy the pieces of `images` [N, size] that begin at `starts` to `out` [N, pieces, length]."""
    for n in range(len(images)):
        for piece in range(len(starts)):
            start = starts[piece]
            for i in range(out.shape[2]):
                out[n, piece, i] = images[n, start + np.uintp(i)]


@kernel
def scatter(pieces: np.ndarray, starts: np.ndarray, images: np.ndarray) -> None:
    """Add `pieces` [N, pieces, length] to `images` [N, size] at `starts`: `gather`'s transpose."""
    for n in range(len(images)):
        for piece in range(len(starts)):
            start = starts[piece]
            for i in range(pieces.shape[2]):
                images[n, start + np.uintp(i)] += pieces[n, piece, i]
