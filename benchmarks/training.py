"""Time DP-SGD per model and step on one core: Opacus's faster mode beside dpaudit.

dpaudit is timed through a whole block, so its figure includes sampling, the canary, the noise,
scoring and accuracy. Opacus is timed on batches that are already in memory, with no data loader.
The two take turns, and each keeps its best time. The limit is the time that the model's matrix
products would take at this core's rate on one large product.
"""

import argparse
import copy
import functools
import time
import warnings

import torch
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

from dpaudit import AuditError
from dpaudit.game.blocks import Job
from dpaudit.recipes import loading
from dpaudit.recipes.experiment import Experiment
from dpaudit.tasks import models
from dpaudit.tasks.settings import Supplied

CASES = {
    "9-6-2, 400": ("randhie", "mlp", [6], 400, 250),
    "64-32-10, 128": ("digits", "mlp", [32], 128, 250),
    "784-64-10, 128": ("fashion-mnist", "mlp", [64], 128, 250),
    "CNN, 128": ("fashion-mnist", "cnn", [32], 128, 100),
}


def job_for(recipe):
    return Job.of(Experiment.of(loading.load(recipe).recipes[0], Supplied()))


def best_times(*works, repeats=5):
    """Each work's least time, after one call to warm it."""
    times = [[] for _ in works]
    for _ in range(repeats + 1):
        for work, taken in zip(works, times, strict=True):
            began = time.perf_counter()
            work()
            taken.append(time.perf_counter() - began)
    return [min(taken[1:]) for taken in times]


def opacus_trainer(module, inputs, targets, mode, steps):
    module = copy.deepcopy(module)
    model, optimizer, *rest = PrivacyEngine().make_private(
        module=module,
        optimizer=torch.optim.SGD(module.parameters(), lr=0.1),
        data_loader=DataLoader(TensorDataset(inputs, targets), batch_size=len(inputs)),
        noise_multiplier=17.0,
        max_grad_norm=0.5,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    criterion = rest[0] if mode == "ghost" else torch.nn.CrossEntropyLoss()

    def train():
        for _ in range(steps):
            optimizer.zero_grad()
            criterion(model(inputs), targets).backward()
            optimizer.step()

    return train


def products_alone(module, inputs):
    with FlopCounterMode(display=False) as counter:
        module(inputs).sum().backward()
    square = torch.rand(1024, 1024)
    (seconds,) = best_times(lambda: square @ square)
    return counter.get_total_flops() * seconds / (2 * 1024**3)


def row(name, data, model, hidden, batch, steps):
    task = {"data": data, "model": model, "hidden": hidden}
    job = job_for({"task": task, "mechanism": {"batch_size": batch, "steps": steps}})
    inputs, targets = job.problem.shared.inputs[:batch], job.problem.shared.targets[:batch]
    module = models.BUILT_IN[model](inputs.shape[1:], job.problem.classes, hidden)
    modes, fewer = ("hooks", "ghost"), steps // 5
    peers = [opacus_trainer(module, inputs, targets, mode, fewer) for mode in modes]
    ours, *theirs = best_times(functools.partial(job, 0), *peers)
    ours, peer = 1e6 * ours / (job.block_size * steps), 1e6 * min(theirs) / fewer
    mode, limit = modes[theirs.index(min(theirs))], 1e6 * products_alone(module, inputs)
    return f"| {name} | {peer:,.0f} ({mode}) | {ours:,.1f} | {peer / ours:.1f}x | {limit:,.1f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="only the cases that start with these words")
    wanted = tuple(parser.parse_args().cases) or ""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print(
        "| Model, batch | Opacus (µs) | dpaudit (µs) | Ratio | Limit (µs) |\n|---|---|---|---|---|"
    )
    for name, case in CASES.items():
        if name.startswith(wanted):
            try:
                print(row(name, *case), flush=True)
            except AuditError as error:
                print(f"| {name} | skipped: {error} |")


if __name__ == "__main__":
    main()
