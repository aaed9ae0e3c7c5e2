"""Architectures of the kinds that users bring."""

import torch
from torch import nn


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.norm, self.relu = nn.GroupNorm(2, channels), nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.second(self.relu(self.norm(self.first(x))))
        out += x
        return self.relu(out)


class ResNet(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.Conv2d(1, 4, 3, 2, bias=False),
            Residual(4),
            Residual(4),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(4, 10),
        )


class Transformer(nn.Module):
    def __init__(self, vocabulary, length, width, tied=False, batch_first=True):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width, padding_idx=0)
        self.places = nn.Embedding(length, width)
        self.block = nn.TransformerEncoderLayer(width, 2, 16, 0.0, batch_first=batch_first)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)
        self.batch_first = batch_first
        if tied:
            self.head.weight = self.tokens.weight

    def forward(self, x):
        hidden = self.tokens(x) + self.places(torch.arange(x.shape[1], device=x.device))
        if self.batch_first:
            return self.head(self.norm(self.block(hidden))).mean(1)
        return self.head(self.norm(self.block(hidden.transpose(0, 1)))).mean(0)
