"""The reference run's noised values and sums, in a scratch file that the other runs read."""

import pickle
from typing import Any

import torch
from torch import Tensor

from dpaudit.tracing.watch.state import WatchState

MOST_BYTES = 1 << 30
"""Of noised values, and again of sums. Past it, both runs of a pair are pinned to noise alone."""


class Tape:
    def __init__(self, state: WatchState) -> None:
        reference = state.spec.reference
        self.is_recording, self.index_file = reference is None, state.file("index", reference)
        self.file = state.file("tape", reference).open("wb" if self.is_recording else "rb", 0)
        self.index: dict[Any, Any] = {}
        self.size = self.pinned_bytes = 0
        if not self.is_recording:
            self.index = pickle.loads(self.index_file.read_bytes())

    def has_room(self, key: Any, value: Tensor) -> bool:
        """Whether the noised value `key` is on the tape, or is to go there."""
        if key in self.index or not self.is_recording:
            return key in self.index
        self.pinned_bytes += value.nbytes
        return self.pinned_bytes <= MOST_BYTES

    def write(self, key: Any, value: Tensor) -> None:
        raw = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        if self.index.get(key, (0, None, None))[1:] != (value.shape, value.dtype):
            self.index[key] = self.size, value.shape, value.dtype
            self.size += len(raw)
        self.file.seek(self.index[key][0])
        self.file.write(raw.data)

    def read(self, key: Any, like: Tensor) -> Tensor | None:
        """The value `key` on the host, if the reference had one of this shape and type."""
        start, *kind = self.index.get(key, (0, None, None))
        if kind != [like.shape, like.dtype]:
            return None
        raw = torch.empty(like.nbytes, dtype=torch.uint8, device="cpu")
        self.file.seek(start)
        self.file.readinto(raw.numpy().data)
        return raw.view(like.dtype).reshape(like.shape)

    def close(self) -> None:
        self.file.close()
        if self.is_recording:
            self.index_file.write_bytes(pickle.dumps(self.index))
