"""A job's blocks as calls, and the executor that trains them: local, on a GPU or on a cluster."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import loky
import numpy as np
import torch

from dpaudit.engine import precision
from dpaudit.execution import devices
from dpaudit.execution.executor import Executor
from dpaudit.execution.options import Execution
from dpaudit.execution.processes import fitting
from dpaudit.execution.resume import Arrays, Call, Runner
from dpaudit.game import placement
from dpaudit.game.blocks import BYTES_PER_NUMBER, Job

_LONG = 8e9  # Numbers in all steps of all runs. Past it, workers start before a block is timed.
_SAMPLE = "sample_"  # It starts the names of the arrays of `Job.sample` in a stored block.


@dataclass(frozen=True)
class BlockCall(Call):
    """The training of one block, whose `runs` models are each scored at `stops` lengths."""

    index: int
    runs: int
    stops: int
    again: Literal["block", "sample"] | None = None
    """What the CPU is to repeat, if this call only confirms a stored block."""

    @property
    def name(self) -> str:
        return f"{self.index:06d}"

    @property
    def trainings(self) -> int:
        return self.runs

    def is_whole(self, stored: Arrays) -> bool:
        return np.shape(stored.get("scores", 0))[:2] == (self.runs, self.stops)

    def witness(self, stored: Arrays) -> tuple[Call, Arrays]:
        """What a GPU trained cannot be repeated: it depends on the GPU and on its free memory."""
        sample = {k.removeprefix(_SAMPLE): v for k, v in stored.items() if k.startswith(_SAMPLE)}
        return replace(self, again="sample" if sample else "block"), sample or stored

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
    keys = [key for key in blocks[0] if not key.startswith(_SAMPLE)]
    return {key: np.concatenate([block[key] for block in blocks])[:models] for key in keys}


def require_device(execution: Execution) -> None:
    """Refuse a device that is not here, unless a cluster's workers may have it."""
    devices.checked(execution.device, remote=execution.scheduler is not None)


def placed(job: Job, execution: Execution) -> tuple[Job, Execution]:
    """The two as they are, or on the CPU with a warning if the device lacks the job's precision."""
    if execution.device == "cpu" or job.problem.start.dtype != torch.float64:
        return job, execution
    with execution.for_own_code(lambda: _has_double) as where:
        ((_, has_double),) = where.require([execution.device])
    if has_double:
        return job, execution
    warning = (
        f"The task is in float64, which {execution.device} lacks, so it was trained on the CPU. "
        'The device can train a task with task.precision = "float32".'
    )
    problem = replace(job.problem, warnings=[*job.problem.warnings, warning])
    return replace(job, problem=problem), replace(execution, device="cpu")


def _has_double(device: str) -> bool:
    return precision.has_double(devices.checked(device))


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
    if free is None:
        return job.block_size
    return devices.block_size(job.numbers_per_run, job.models, free, sharers)


def _server(job: Job, device: str) -> Callable[[BlockCall], Arrays]:
    trainer, sample = placement.BlockTrainer(job, device), functools.cache(job.sample)

    def serve(call: BlockCall) -> Arrays:
        if call.again:
            return sample() if call.again == "sample" else job(call.index)
        arrays = trainer(call.index)
        if device != "cpu" or trainer.at_once < job.block_size:
            arrays |= {_SAMPLE + key: value for key, value in sample().items()}
        return arrays

    return serve
