"""The saved buffers of a script's model, and how training changed them."""

import torch
from torch import nn


class Buffers:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.start = {name: b.detach().cpu().double().clone() for name, b in model.named_buffers()}

    def _now(self, name: str) -> torch.Tensor:
        return self.model.get_buffer(name).detach().cpu().double()

    def changed(self) -> list[str]:
        saved = self.model.state_dict().keys()
        return [
            name
            for name, start in self.start.items()
            if name in saved
            and not torch.equal(self._now(name).nan_to_num(), start.nan_to_num())
            and (start.numel() > 1 or self.model.get_buffer(name).is_floating_point())
        ]

    def is_harmless(self, name: str) -> bool:
        """Whether it looks like a counter, or like an average of some weights."""
        now, start = self._now(name), self.start[name]
        if now.numel() == 1:
            return bool(now == now.round())
        weights = [p.detach().cpu() for p in self.model.parameters() if p.shape == now.shape]
        return now.shape == start.shape and any(
            (now - p).norm() < (start - p).norm() for p in weights
        )
