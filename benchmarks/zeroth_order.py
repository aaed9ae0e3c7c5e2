"""Time zeroth-order training per model and step on one core, as training.py does DP-SGD.

Networks are set beside JAX. The last column counts the products of all 2K points, but a first
linear layer only K + 1 times. Tiny models are set beside a loop over one model, which evaluates all
2K points in one product, and like dpaudit evaluates the quadratic's identical records once.
"""

import functools
import math

import torch
from training import best_times, job_for, on_one_core, operations, print_rows, products_alone, shown

from dpaudit.engine.recording import record

STEPS, DIRECTIONS = 50, 5
ZOGD = {"name": "noisy-zogd", "directions": DIRECTIONS, "smoothing": 0.01, "learning_rate": 0.1}
DPZERO = {"name": "dpzero", "batch_size": 128, "learning_rate": 0.001}
# The task, the mechanism, the records of a step, and the numbers of models that JAX tries.
NETWORKS = {
    "Noisy-ZOGD, 64-32-10, 256": ({"data": "digits", "records": 256}, ZOGD, 256, (1, 8, 32)),
    "Noisy-ZOGD, 784-64-10, 256": (
        {"data": "fashion-mnist", "hidden": [64], "records": 256},
        ZOGD,
        256,
        (1, 4),
    ),
    "DPZero, CNN, 128": ({"data": "fashion-mnist", "model": "cnn"}, DPZERO, 128, (1, 4)),
}
TINY = {
    "quadratic, 20 parameters": {"data": "quadratic"},
    "logistic, 200 records of randhie": {"data": "randhie", "model": "linear", "records": 200},
}


def one_model(mechanism, clipped_mean, dimension, dtype):
    w, k, rate = torch.zeros(dimension, dtype=dtype), DIRECTIONS, mechanism.learning_rate
    along, across = (
        mechanism.noise_std * math.sqrt(v) for v in mechanism.noise_variances(dimension)
    )
    for _ in range(STEPS):
        basis, triangle = torch.linalg.qr(torch.randn(dimension, k, dtype=dtype))
        u = (basis * triangle.diagonal().sign()).T
        offsets = mechanism.smoothing * u
        slopes = clipped_mean(torch.cat([w + offsets, w - offsets]))
        moves = along * torch.randn(k, dtype=dtype) - slopes / k
        w += rate * (moves @ u + across * torch.randn(dimension, dtype=dtype))
        w /= (w.norm() / mechanism.radius).clamp(min=1)


def network_row(name, task, mechanism, batch, stacks):
    import jax_peer  # JAX counts its cores when it is imported.

    job = job_for({"task": task, "mechanism": mechanism | {"steps": STEPS}})
    shared, module, count = job.problem.shared, job.problem.plain.module, job.mechanism.directions
    inputs, targets, fewer = shared.inputs[:batch], shared.targets[:batch], 10
    given = record(module, inputs), *(t.numpy() for t in (job.problem.start, inputs, targets))
    peers = [jax_peer.zeroth_order_trainer(*given, n, fewer, job.mechanism) for n in stacks]
    times = best_times(functools.partial(job, 0), *peers, repeats=7)
    ours = 1e6 * times[0] / (job.block_size * STEPS)
    jax = min(1e6 * t / (fewer * models) for t, models in zip(times[1:], stacks, strict=True))
    first = operations(module[0], inputs, False) if isinstance(module[0], torch.nn.Linear) else 0
    alone = products_alone(2 * count * operations(module, inputs, False) - (count - 1) * first)
    return f"| {name} | {shown(jax)} | {shown(ours)} | {jax / ours:.1f}x | {shown(1e6 * alone)} |"


def tiny_row(name, task):
    settings = {"name": "noisy-zogd", "steps": STEPS, "directions": DIRECTIONS, "radius": 1.0}
    job = job_for({"task": task, "mechanism": settings})
    mechanism, shared, start = job.mechanism, job.problem.shared, job.problem.start
    if task["data"] != "quadratic":
        columns = torch.cat([shared.inputs.T, torch.ones(1, len(shared))])
        targets = shared.targets.expand(2 * DIRECTIONS, 1, -1)

    def clipped_mean(points):
        if task["data"] == "quadratic":
            losses = 0.25 * points.square().sum(1, keepdim=True)
        else:
            logits = points.view(len(points), 2, -1) @ columns
            losses = -logits.log_softmax(1).gather(1, targets)[:, 0]
        slopes = (losses[:DIRECTIONS] - losses[DIRECTIONS:]) / (2 * mechanism.smoothing)
        return slopes.clamp(-mechanism.clip, mechanism.clip).mean(1)

    peer, ours = best_times(
        lambda: one_model(mechanism, clipped_mean, len(start), start.dtype), lambda: job(0)
    )
    peer, ours = 1e6 * peer / STEPS, 1e6 * ours / (job.block_size * STEPS)
    return f"| {name} | {peer:.0f} | {ours:.1f} | {peer / ours:.1f}x |"


if __name__ == "__main__":
    wanted = on_one_core(__doc__)
    print("| Training, model, batch | JAX | dpaudit | Over JAX | Products alone |")
    print("|---" * 5 + "|")
    print_rows(network_row, wanted, NETWORKS)
    print("\n| Task | One-model loop | dpaudit | Ratio |\n|---|---|---|---|")
    print_rows(tiny_row, wanted, {name: (task,) for name, task in TINY.items()})
