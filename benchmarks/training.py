"""Time DP-SGD per model and step on one core: Opacus and JAX beside dpaudit.

dpaudit is timed through a whole block, so its figure includes sampling, the canary, the noise,
scoring and accuracy. The peers are timed on batches that are already in memory, Opacus in its
faster mode and JAX at its best number of models. All take turns, and each keeps its best time.
The last column is the time of the model's products alone, at the core's peak rate.

The images of the last two rows are random, which changes no timing.
"""

import argparse
import copy
import functools
import os
import time
import warnings

import numpy as np
import torch
from opacus import PrivacyEngine
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

from dpaudit import AuditError
from dpaudit.engine.compiled import jit
from dpaudit.game.blocks import Job
from dpaudit.recipes import loading
from dpaudit.recipes.experiment import Experiment
from dpaudit.tasks.settings import Supplied

# The task, the batch, our steps, the peers' steps, and the numbers of models that JAX tries.
CASES = {
    "9-6-2, 400": ({"data": "randhie", "hidden": [6]}, 400, 250, 50, (8, 64, 256)),
    "64-32-10, 128": ({"data": "digits"}, 128, 250, 50, (2, 8, 64)),
    "784-64-10, 128": ({"data": "fashion-mnist", "hidden": [64]}, 128, 250, 50, (2, 8, 32)),
    "CNN, 128": ({"data": "fashion-mnist", "model": "cnn"}, 128, 100, 6, (2, 4)),
    "ConvNet, 128": ({"model": "convnet"}, 128, 100, 4, (2, 4)),
    "ResNet-18, 128": ({"model": "resnet"}, 128, 16, 1, (1,)),
}


def job_for(recipe, supplied=None):
    return Job.of(Experiment.of(loading.load(recipe).recipes[0], supplied or Supplied()))


def case_job(task, batch, steps):
    rng = np.random.default_rng(0)
    images = rng.random((1280, 3, 32, 32), np.float32), rng.integers(10, size=1280)
    recipe = {
        "task": task,
        "mechanism": {"batch_size": batch, "steps": steps},
        "adversary": {"name": "random-dimension"},
    }
    return job_for(recipe, Supplied(data=None if "data" in task else images))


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
    module = copy.deepcopy(module).to(inputs.device).train()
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

    def loss(outputs):
        if targets.dim() == 1:
            return criterion(outputs, targets)
        shape = {"shape": outputs.mT.shape} if mode == "ghost" else {}
        return criterion(outputs.mT.flatten(0, 1), targets.flatten(), **shape)

    def train():
        for _ in range(steps):
            optimizer.zero_grad()
            loss(model(inputs)).backward()
            optimizer.step()
        next(model.parameters()).sum().item()  # It waits for a GPU.

    return train


def operations(module, inputs, learns=True):
    """The floating-point operations in the products of a forward pass, and maybe a backward one."""
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        total = copy.deepcopy(module)(inputs).sum()
        if learns:
            total.backward()
    return counter.get_total_flops()


def products_alone(count):
    """The seconds for so many operations, at the core's peak rate."""
    code = jit.Code(jit.VECTORS, jit.INT)
    memory, rounds = code.arguments
    sums, factor = [code.variable(memory[i]) for i in range(12)], memory[12]
    for _ in code.range(rounds):
        for cell in sums:
            cell[0] = factor.times(factor, cell[0])
    for i, cell in enumerate(sums):
        memory[i] = cell[0]
    zeros = np.zeros(13 * jit.LANES, np.float32)
    (seconds,) = best_times(functools.partial(code.compiled(), zeros, 10**7))
    return count * seconds / (2 * 12 * jit.LANES * 10**7)


def row(name, task, batch, steps, fewer, stacks):
    import jax_peer  # JAX counts its cores when it is imported.

    job = case_job(task, batch, steps)
    shared, module = job.problem.shared, job.problem.plain.module
    inputs, targets = shared.inputs[:batch], shared.targets[:batch]
    arrays = [tensor.numpy() for tensor in (job.problem.start, inputs, targets)]
    modes = "hooks", "ghost"
    peers = [opacus_trainer(module, inputs, targets, mode, fewer) for mode in modes]
    peers += [jax_peer.trainer(shared.network.graph, *arrays, models, fewer) for models in stacks]
    times = best_times(functools.partial(job, 0), *peers, repeats=2 if fewer == 1 else 7)
    ours = 1e6 * times[0] / (job.block_size * steps)
    opacus, mode = min((1e6 * t / fewer, mode) for t, mode in zip(times[1:3], modes, strict=True))
    jax = min(1e6 * t / (fewer * models) for t, models in zip(times[3:], stacks, strict=True))
    cells = [name, f"{shown(opacus)} ({mode})", shown(jax), shown(ours)]
    cells += [f"{opacus / ours:.1f}x", f"{jax / ours:.1f}x"]
    return f"| {' | '.join(cells)} | {shown(1e6 * products_alone(operations(module, inputs)))} |"


def shown(microseconds):
    return f"{microseconds:,.{int(microseconds < 100)}f}"


def print_rows(row, wanted, cases=CASES):
    """Print `row` of each case that starts with one of the words `wanted`, or of all."""
    warnings.simplefilter("ignore")
    for name, case in cases.items():
        if name.startswith(tuple(wanted) or ""):
            try:
                print(row(name, *case), flush=True)
            except AuditError as error:
                print(f"| {name} | skipped: {error} |")


def on_one_core(description):
    """Keep to one core, and return the words that choose the cases."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", help="only the cases that start with these words")
    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):  # Elsewhere JAX has all the cores, to its advantage.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    return parser.parse_args().cases


if __name__ == "__main__":
    wanted = on_one_core(__doc__)
    print("| Model, batch | Opacus | JAX | dpaudit | Over Opacus | Over JAX | Products alone |")
    print("|---" * 7 + "|")
    print_rows(row, wanted)
