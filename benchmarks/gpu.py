"""Time DP-SGD per model and step on a GPU, beside Opacus on it, as a table for the manual.

The cases and the method are those of training.py. `make gpu` runs the CUDA tests first.
"""

import argparse
import dataclasses
import functools
import sys

import torch
import training

from dpaudit import AuditError
from dpaudit.engine import precision
from dpaudit.execution import devices
from dpaudit.game import placement


def row(device, name, task, batch, steps, fewer, stacks):
    job = training.case_job(task, batch, steps)
    shared, module = job.problem.shared, job.problem.plain.module
    inputs, targets = shared.inputs[:batch].to(device), shared.targets[:batch].to(device)
    modes = "hooks", "ghost"
    with precision.full(inputs.device):
        peers = [training.opacus_trainer(module, inputs, targets, mode, fewer) for mode in modes]
        opacus = 1e6 * min(training.best_times(*peers)) / fewer
    if device != "cpu":
        del peers
        devices.release(device)
        runs = devices.block_size(job.numbers_per_run, job.models, devices.free_bytes(device))
        job = dataclasses.replace(placement.moved(job, device), block_size=runs, models=runs)
    (seconds,) = training.best_times(functools.partial(job, 0), repeats=2)
    ours = 1e6 * seconds / (job.block_size * steps)
    cells = name, f"{job.block_size:,}", training.shown(opacus), training.shown(ours)
    return f"| {' | '.join(cells)} | {opacus / ours:.1f}x |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="only the cases that start with these words")
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N, mps, or cpu to try it")
    given = parser.parse_args()
    try:
        precision.require_full(device := devices.checked(given.device))
    except AuditError as error:
        sys.exit(f"Error: {error}")
    name = torch.cuda.get_device_name(device) if device.startswith("cuda") else device.upper()
    print(f"Microseconds per model and step on one {name}, with PyTorch {torch.__version__}:\n")
    print("| Model, batch | Models in a block | Opacus | dpaudit | Over Opacus |")
    print("|---" * 5 + "|")
    training.print_rows(functools.partial(row, device), given.cases)


if __name__ == "__main__":
    main()
