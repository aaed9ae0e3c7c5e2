"""Ghost clipping: per-record gradients kept as factors, unless multiplying out is cheaper.

Wherever a weight multiplies something, a record's gradient is a sum over T places (the tokens of a
sequence, or the windows of an image) of an outer product. So its squared norm follows from two
T x T Gram matrices, and the clipped sum over a batch is one matrix product.
"""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from dpaudit.engine import products

_WHOLE = 0.7  # A gradient is multiplied out if it has at most this many times its factors' entries.


@dataclass(frozen=True)
class Factors:
    """One use of a weight [G x rows, columns] in G groups. Either R may be 1, for all runs."""

    left: Tensor
    """[R, G, B, T, rows], or the indices [R, G, B, T] of one-hot rows."""
    right: Tensor
    """[R, G, B, T, columns]"""

    @property
    def indexed(self) -> bool:
        return not self.left.is_floating_point()


class Gradients:
    """Every record's gradient for one weight, summed over all the `uses` of that weight."""

    def __init__(self, uses: list[Factors], rows: int) -> None:
        self.uses = uses
        self.rows = rows
        self.whole = None
        places = sum(use.right.shape[3] for use in uses)
        columns = uses[0].right.shape[4]
        stored = places * columns
        if not all(use.indexed for use in uses):
            stored += places * rows
        if places > 1 and rows * columns <= _WHOLE * stored:
            self.whole = sum((_product(use, rows) for use in uses[1:]), _product(uses[0], rows))

    def squared_norms(self) -> Tensor:
        """[R, B]: each record's squared gradient norm."""
        if self.whole is not None:
            return torch.linalg.vector_norm(self.whole, dim=(3, 4)).square_().sum(1)
        terms, diagonals = [], []
        for a, b in itertools.combinations_with_replacement(self.uses, 2):
            pairs = _left_gram(a, b) * _gram(a.right, b.right)
            terms.append(pairs.sum((1, 3, 4)) * (1 if a is b else 2))
            if a is b:
                diagonals.append(pairs.diagonal(dim1=3, dim2=4).sum((1, 3)))
        # Where the terms cancel, their rounding must not make a gradient seem short.
        rounding = 8 * torch.finfo(terms[0].dtype).eps * sum(diagonals[1:], diagonals[0])
        return sum(terms[1:], terms[0]).clamp_(min=0) + rounding

    def weighted_sum(self, factors: Tensor) -> Tensor:
        """[R, G, rows, columns], with the records' gradients weighted by `factors` [R, B]."""
        if self.whole is not None:
            summed = factors[:, None, None] @ self.whole.flatten(3)
            return summed.view(*summed.shape[:2], self.rows, -1)
        scale = factors[:, None, :, None, None]
        terms = []
        for use in self.uses:
            left, right = use.left, use.right
            if use.indexed or (len(left), right.shape[4]) < (len(right), left.shape[4]):
                right = right * scale
            else:
                left = left * scale
            terms.append(_product(Factors(left.flatten(2, 3), right.flatten(2, 3)), self.rows))
        return sum(terms[1:], terms[0])


def _product(use: Factors, rows: int) -> Tensor:
    """[..., rows, columns]: the sum over the last of the leading axes."""
    left, right = use.left, use.right
    if use.indexed:
        total = right.new_zeros(*right.shape[:-2], rows, right.shape[-1])
        return total.scatter_add_(-2, left[..., None].expand_as(right), right)
    if left.dim() == 4 and products.is_large(left.mT, right.mT):  # It copies the first operand.
        if left.shape[3] <= right.shape[3]:
            return products.times(left.mT, right.mT)
        return products.times(right.mT, left.mT).mT
    if len(right) < len(left):  # Broadcasting would copy the shared factor for every run.
        product = left.new_empty(*left.shape[:-2], rows, right.shape[-1])
        for run, out in zip(left, product, strict=True):
            torch.matmul(run.mT, right[0], out=out)
        return product
    return left.mT @ right


def _gram(first: Tensor, second: Tensor) -> Tensor:
    if first.shape[3] == 1 and second.shape[3] == 1:  # BLAS is slow on so many tiny products.
        return (first * second).sum(4, keepdim=True)
    return first @ second.mT


def _left_gram(a: Factors, b: Factors) -> Tensor:
    """[R, G, B, T of a, T of b]"""
    if a.indexed and b.indexed:
        return a.left[..., :, None] == b.left[..., None, :]
    if b.indexed:
        return a.left.take_along_dim(b.left[..., None, :], dim=4)
    return _left_gram(b, a).mT if a.indexed else _gram(a.left, b.left)
