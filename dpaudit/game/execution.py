"""Where an audit's blocks are trained: in local processes, on a GPU, or on a cluster."""

import functools
from collections.abc import Callable, Generator
from dataclasses import dataclass

import numpy as np
import torch

from dpaudit.core.errors import AuditError
from dpaudit.game import devices, workers
from dpaudit.game.blocks import Job

Trained = dict[str, np.ndarray]


@dataclass(frozen=True)
class Execution:
    """Of these, only the kind of `device` affects a score."""

    workers: int | None = None
    progress: bool = True
    device: str = "cpu"
    scheduler: str | None = None

    def __post_init__(self) -> None:
        devices.checked(self.device, remote=self.scheduler is not None)

    def block_size(self, job: Job) -> int:
        """For a new audit. One that is resumed keeps its own."""
        if self.device == "cpu":
            return job.block_size
        if self.scheduler is None:
            free = devices.free_bytes(self.device)
        else:
            from dpaudit.game.cluster import Cluster

            with Cluster(self.scheduler, lambda: devices.free_bytes) as cluster:
                ((_, free),) = cluster.require([self.device])
        return devices.block_size(job.numbers_per_run, job.models, free)

    def train(self, job: Job, indices: list[int]) -> Generator[tuple[int, Trained], None, None]:
        """Yield each of these blocks with its index, as they finish."""
        if not indices:
            return
        prepare = functools.partial(_on_device, job, self.device)
        if self.scheduler is not None:
            from dpaudit.game.cluster import Cluster

            with Cluster(self.scheduler, prepare) as cluster:
                yield from cluster.require(indices)
        elif self.device == "cpu":
            size = 12 * job.numbers_per_run * job.block_size
            yield from workers.run(job, indices, self.workers, size)
        else:
            yield from zip(indices, map(prepare(), indices), strict=True)


def _on_device(job: Job, device: str) -> Callable[[int], Trained]:
    if device == "cpu":
        return job
    job = devices.moved(job, devices.checked(device))

    def train(index: int) -> Trained:
        try:
            return job(index)
        except torch.OutOfMemoryError:
            raise AuditError(
                f"device: {device} ran out of memory on a block of {job.block_size} models. "
                "Finished work is kept: free some, and run the same command again."
            ) from None

    return train
