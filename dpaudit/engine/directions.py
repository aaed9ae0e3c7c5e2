"""Random directions, made orthonormal in the quickest way that is exact for their shape."""

import torch
from torch import Tensor

from dpaudit.engine.compiled import gram_schmidt

_NEARLY_ORTHOGONAL = 32  # Parameters for each direction. With fewer, only QR is exact.
_MOST_COMPILED = 16, 1 << 20  # Directions and parameters.


def orthonormal(drawn: Tensor) -> Tensor:
    """Gram and Schmidt's basis for each run's Gaussian rows [R, K, P], which it may overwrite."""
    runs, count, size = drawn.shape
    if size < _NEARLY_ORTHOGONAL * count:
        basis, triangle = torch.linalg.qr(drawn.mT)
        return basis.mT * triangle.diagonal(dim1=1, dim2=2).sign()[..., None]
    is_plain = drawn.is_cpu and drawn.dtype == torch.float32 and drawn.is_contiguous()
    if is_plain and count <= _MOST_COMPILED[0] and size <= _MOST_COMPILED[1]:
        gram_schmidt.orthonormaliser(size)(drawn.numpy(), runs, count)
        return drawn
    factor = torch.linalg.cholesky_ex(drawn @ drawn.mT).L
    return torch.linalg.inv_ex(factor).inverse @ drawn
