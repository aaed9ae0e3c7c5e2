"""A job on its device: moving it there, and training as many runs at once as the memory holds."""

import functools
from dataclasses import replace

from torch import Tensor

from dpaudit.core import memory
from dpaudit.core.errors import AuditError
from dpaudit.core.training import Canary, Records, Release
from dpaudit.engine import precision
from dpaudit.execution import devices
from dpaudit.execution.resume import Arrays
from dpaudit.game.blocks import BYTES_PER_NUMBER, Job, joined, runs_per_block


def moved(job: Job, device: str) -> Job:
    """The job on `device`. The user's own attack and canary function go on running on the CPU."""
    move = functools.partial(devices.moved, device=device, float64=precision.has_double(device))
    if not job.has_own_adversary:
        return move(job)
    attack, canary = job.strategy.attack, job.strategy.canary

    def scores(release: Release) -> Tensor:
        return attack(devices.moved(release, "cpu"))

    def records(step: int) -> Records:
        return move(canary.at(step))

    strategy = replace(
        job.strategy,
        attack=scores,
        canary=Canary(records) if callable(canary.records) else move(canary),
    )
    return replace(job, problem=move(job.problem), mechanism=move(job.mechanism), strategy=strategy)


class BlockTrainer:
    """Trains a job's blocks on `device`, each in as few parts as its memory allows.

    A stored block always has the job's `block_size`. So whatever the memory, now or when the audit
    is resumed, each model is in just one block and keeps its coin.
    """

    def __init__(self, job: Job, device: str) -> None:
        self.job, self.device = job, device
        self.at_once = job.block_size
        """How many runs it trains together. That is halved whenever the memory runs out."""
        if device == "cpu":  # The blocks may have been sized for a GPU.
            fit = memory.capacity() // (2 * BYTES_PER_NUMBER * job.numbers_per_run)
            self.at_once = min(self.at_once, max(fit, runs_per_block(job.numbers_per_run)))

    @functools.cached_property
    def _placed(self) -> Job:
        if self.device == "cpu":
            return self.job
        precision.require_full(devices.checked(self.device))
        return moved(self.job, self.device)

    def __call__(self, index: int) -> Arrays:
        """The arrays of one block, as `Job` gives them."""
        parts: list[Arrays] = []
        done, runs = 0, self.job.runs_in(index)
        while done < runs:
            if part := self._attempt(index, done):
                parts.append(part)
                done += len(part["member"])
                continue
            devices.release(self.device)
            if (failed := min(self.at_once, runs - done)) == 1:
                raise AuditError(
                    f"device: {self.device} ran out of memory on a single model. Finished work is "
                    "kept: free some and run the same command again, or add --device cpu."
                )
            self.at_once = failed // 2
        return joined(parts)

    def _attempt(self, index: int, first: int) -> Arrays | None:
        """The next part, or None for lack of memory. The error would keep its tensors alive."""
        try:
            return self._placed.part(index, first, self.at_once)
        except (RuntimeError, AuditError) as error:
            if self.device == "cpu" or not devices.ran_out(error):
                raise
        return None
