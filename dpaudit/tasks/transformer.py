"""The built-in transformer: a language model, or a classifier of sequences or pictures."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dpaudit.core.errors import AuditError

_HEAD_WIDTH, _MOST_TOKENS = 16, 4096


class _Block(nn.Module):
    def __init__(self, width: int, is_causal: bool) -> None:
        super().__init__()
        self.heads, self.is_causal = width // _HEAD_WIDTH, is_causal
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.attention(self.first_norm(x)).unflatten(2, (3, self.heads, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        seen = F.scaled_dot_product_attention(query, key, value, is_causal=self.is_causal)
        x = x + self.mix(seen.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second_norm(x))))


class Transformer(nn.Module):
    """Blocks that normalise first, with learned positions.

    A token is one of `words`. Without those, it is one of `tokens` equal pieces of the input.
    """

    def __init__(
        self, tokens: int, words: int | None, size: int, outputs: int, hidden: list[int], each: bool
    ) -> None:
        """With `each`, every token gets its own outputs, and sees only the tokens up to it."""
        super().__init__()
        width, self.tokens, self.each = hidden[0], tokens, each
        self.embedding = nn.Embedding(words, width) if words else nn.Linear(size // tokens, width)
        self.positions = nn.Embedding(tokens, width)
        self.blocks = nn.Sequential(*(_Block(width, each) for _ in hidden))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        places = torch.arange(self.tokens, device=inputs.device).repeat(len(inputs), 1)
        if inputs.is_floating_point():
            inputs = inputs.reshape(len(inputs), self.tokens, -1)
        x = self.norm(self.blocks(self.embedding(inputs) + self.positions(places)))
        return self.head(x).mT if self.each else self.head(x.mean(1))


def of(inputs: list[np.ndarray], targets: list[np.ndarray], hidden: list[int]) -> nn.Module:
    """The model that fits all the parts of a data set.

    Rows of whole numbers from 0 are words. A picture's tokens are its rows, and a table's its
    columns.
    """
    shape, each = inputs[0].shape[1:], targets[0].ndim == 2
    if len(set(hidden)) != 1 or hidden[0] % _HEAD_WIDTH:
        raise AuditError(
            f"task.hidden: 'transformer' needs one width for each block, all the same multiple of "
            f"{_HEAD_WIDTH}, such as [64, 64]."
        )
    is_text = inputs[0].dtype.kind == "i" and len(shape) == 1
    is_text = is_text and min(part.min(initial=0) for part in inputs) >= 0
    size, side = math.prod(shape), math.isqrt(shape[0])
    tokens = (
        math.prod(shape[:-1]) if shape[1:] else side if side**2 == size and not is_text else size
    )
    if targets[0].dtype.kind != "i" or targets[0].shape[1:] not in ((), (tokens,)):
        raise AuditError(
            f"task.model: 'transformer' needs a class index for each record, or for each of its "
            f"{tokens:,} tokens."
        )
    if tokens > _MOST_TOKENS:
        raise AuditError(f"task.model: 'transformer' takes at most {_MOST_TOKENS:,} tokens.")
    words, classes = (1 + max(int(a.max(initial=1)) for a in part) for part in (inputs, targets))
    return Transformer(tokens, words if is_text else None, size, classes, hidden, each)
