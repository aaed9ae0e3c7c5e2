"""A job's blocks as calls, and the executor that trains them: local, on a GPU or on a cluster."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import loky
import numpy as np
import torch

from dpaudit.core.errors import AuditError
from dpaudit.engine import precision
from dpaudit.execution import devices
from dpaudit.execution.executor import Executor
from dpaudit.execution.options import Execution
from dpaudit.execution.processes import fitting
from dpaudit.execution.resume import Arrays, Call, Runner
from dpaudit.game.blocks import BYTES_PER_NUMBER, Job

_LONG = 8e9  # Numbers in all steps of all runs. Past it, workers start before a block is timed.


@dataclass(frozen=True)
class BlockCall(Call):
    """The training of one block, whose `runs` models are each scored at `stops` lengths."""

    index: int
    runs: int
    stops: int

    @property
    def name(self) -> str:
        return f"{self.index:06d}"

    @property
    def trainings(self) -> int:
        return self.runs

    def is_whole(self, stored: Arrays) -> bool:
        return np.shape(stored.get("scores", 0))[:2] == (self.runs, self.stops)

    def resembles(self, stored: Arrays, fresh: Arrays) -> bool:
        """Training magnifies rounding in some runs, as where a ReLU flips, but not in most."""
        if not np.array_equal(stored.get("member", 0), fresh["member"]):
            return False
        old, new = (
            np.nan_to_num(arrays["scores"], posinf=0, neginf=0) for arrays in (stored, fresh)
        )
        accuracy = np.nan_to_num(stored["accuracy"] - fresh["accuracy"])
        gaps, member = abs(old - new).transpose(0, 2, 1), fresh["member"]
        worst = max(np.median(gaps[world]) for world in (member, ~member) if world.any())
        is_close = worst <= 1e-3 * (old.std() or abs(old).max())
        return bool(is_close and np.median(abs(accuracy)) <= 0.003)


def train(job: Job, models: int, runner: Runner, label: str = "Training") -> Arrays:
    """The arrays of the job's first `models` runs, as `Job` gives them for one block."""
    indices = range(-(-models // job.block_size))
    blocks = runner.run([BlockCall(i, job.runs_in(i), len(job.stops)) for i in indices], label)
    return {key: np.concatenate([block[key] for block in blocks])[:models] for key in blocks[0]}


def require_device(execution: Execution) -> None:
    """Refuse a device that is not here, unless a cluster's workers may have it."""
    devices.checked(execution.device, remote=execution.scheduler is not None)


def executor(job: Job, execution: Execution) -> Executor:
    prepare = functools.partial(_server, job, execution.device)
    each = BYTES_PER_NUMBER * job.numbers_per_run * job.block_size
    if execution.workers is None and job.models * job.stops[-1] * job.numbers_per_run > _LONG:
        execution = replace(execution, workers=fitting(loky.cpu_count(), each))
    return execution.for_own_code(prepare, each)


def block_size(job: Job, execution: Execution) -> int:
    """The number of runs in a new audit's blocks. One that is resumed keeps its own."""
    if execution.device == "cpu":
        return job.block_size
    with execution.for_own_code(lambda: devices.free_bytes) as where:
        ((_, free),) = where.require([execution.device])
        sharers = where.most_on_one_machine()
    return devices.block_size(job.numbers_per_run, job.models, free, sharers)


def _server(job: Job, device: str) -> Callable[[BlockCall], Arrays]:
    if device != "cpu":
        job = devices.moved(job, devices.checked(device))
        precision.require_full(device)

    def serve(call: BlockCall) -> Arrays:
        try:
            return job(call.index)
        except torch.OutOfMemoryError:
            raise AuditError(
                f"device: {device} ran out of memory on a block of {job.block_size} models. "
                "Finished work is kept: free some, and run the same command again."
            ) from None

    return serve
