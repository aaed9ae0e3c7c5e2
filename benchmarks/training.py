"""Time DP-SGD per model and step on one core: Opacus's faster mode beside dpaudit.

dpaudit is timed through a whole block, so its figure includes sampling, the canary, the noise,
scoring and accuracy. Opacus is timed on batches that are already in memory, with no data loader.
"""

import argparse
import copy
import time
import warnings

import torch
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, TensorDataset

from dpaudit.game import sources
from dpaudit.game.blocks import Job
from dpaudit.game.study import Study
from dpaudit.tasks import models
from dpaudit.tasks.task import Supplied

CASES = {
    "9-6-2, 400": ("randhie", "mlp", [6], 400, 250),
    "64-32-10, 128": ("digits", "mlp", [32], 128, 250),
    "784-64-10, 128": ("fashion-mnist", "mlp", [64], 128, 50),
    "CNN, 128": ("fashion-mnist", "cnn", [32], 128, 10),
}


def job_for(recipe):
    return Job.of(Study.of(sources.load(recipe).recipes[0], Supplied()))


def best_time(work, repeats=5):
    work()
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


def opacus_step(module, inputs, targets, mode, steps):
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

    return best_time(train) / steps


def measure(data, model, hidden, batch, steps):
    task = {"data": data, "model": model, "hidden": hidden}
    job = job_for({"task": task, "mechanism": {"batch_size": batch, "steps": steps}})
    ours = best_time(lambda: job(0)) / (job.block_size * steps)
    inputs, targets = job.problem.shared.inputs[:batch], job.problem.shared.targets[:batch]
    module = models.BUILT_IN[model](inputs.shape[1:], job.problem.classes, hidden)
    theirs = {m: opacus_step(module, inputs, targets, m, steps // 5) for m in ("hooks", "ghost")}
    return ours, theirs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="only the cases that start with these words")
    wanted = tuple(parser.parse_args().cases) or ""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print("| Model, batch | Opacus (µs) | dpaudit (µs) | Ratio |\n|---|---|---|---|")
    for name, case in CASES.items():
        if name.startswith(wanted):
            ours, theirs = measure(*case)
            mode = min(theirs, key=theirs.get)
            peer = theirs[mode]
            print(
                f"| {name} | {peer * 1e6:,.0f} ({mode}) | {ours * 1e6:,.1f} | {peer / ours:.1f}x |"
            )


if __name__ == "__main__":
    main()
