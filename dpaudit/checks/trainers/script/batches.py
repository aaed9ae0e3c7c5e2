"""Tracing each noised step to the records that a loader delivered for it."""

import hashlib

import numpy as np

from dpaudit.checks.scripts.log import Uses
from dpaudit.checks.trainers.script.records import Delivery, Loaders, Records


class BatchTracer:
    def __init__(self, records: Records, loaders: Loaders) -> None:
        self.records, self.loaders = records, loaders
        self.uses: np.ndarray | None = None
        self.traced = self.untraced = self.within_a_step = 0
        self.first_repeat: int | None = None
        self._firsts: dict[bytes, int] = {}
        self._traced_digest: bytes | None = None

    def first_step_with(self, content: bytes | None, step: int) -> int:
        """The first step that had the batch just traced, by its indices or by its `content`."""
        digests = [digest for digest in (self._traced_digest, content) if digest]
        first = min((self._firsts.get(digest, step) for digest in digests), default=step)
        self._firsts |= dict.fromkeys(digests, first)
        self._traced_digest = None
        return first

    def trace(self, rows: int, matched: list[Delivery], pieces: int) -> int | None:
        """Note a step of `rows` records in `pieces` passes, whose inputs resembled `matched`.

        If the rows cannot be traced, return how many private records were delivered, if any were.
        """
        unused = self.loaders.unused(self.records.overlaps, pieces + 1)
        options = [list(dict.fromkeys(matched))] if matched else []
        # A loader may run one batch ahead, and the script may split a batch into pieces.
        for ahead in (0, 1):
            earlier = unused[: len(unused) - ahead]
            options += [earlier[start:] for start in range(len(earlier))]
        for deliveries in options:
            if sum(len(delivery.indices) for delivery in deliveries) == rows:
                self._count(deliveries)
                return None
        self.untraced += rows > 0
        for delivery in unused:
            delivery.used = True
        return sum(len(delivery.indices) for delivery in matched or unused) or None

    def _count(self, deliveries: list[Delivery]) -> None:
        size = len(deliveries[0].dataset)
        if self.uses is None:
            self.uses = np.zeros(size, int)
        for delivery in deliveries:
            delivery.used = True
        if any(len(delivery.dataset) != len(self.uses) for delivery in deliveries):
            self.untraced += 1
            return
        indices, counts = np.unique(
            np.concatenate([d.indices for d in deliveries]), return_counts=True
        )
        if self.first_repeat is None and self.uses[indices].any():
            self.first_repeat = self.traced
        self.uses[indices] += counts
        self.traced += 1
        self.within_a_step = max(self.within_a_step, int(counts.max(initial=0)))
        self._traced_digest = hashlib.sha256(indices.tobytes()).digest() if len(indices) else None

    def summary(self) -> Uses | None:
        """The records' uses, if every step was traced."""
        if self.uses is None or self.untraced:
            return None
        return Uses(
            records=len(self.uses),
            steps=self.traced,
            most=int(self.uses.max()),
            within_a_step=self.within_a_step,
            first_repeat=self.traced if self.first_repeat is None else self.first_repeat,
        )
