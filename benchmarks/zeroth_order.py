"""Time Noisy-ZOGD per model and step on one core: a vectorised one-model loop beside dpaudit.

The loop evaluates all 2K points on all records in one product, and like dpaudit it evaluates the
quadratic's identical records once.
"""

import math

import torch
from training import best_times, job_for

STEPS, DIRECTIONS = 50, 5
CASES = {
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


def measure(task):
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
    return peer / STEPS, ours / (job.block_size * STEPS)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Task | One-model loop (µs) | dpaudit (µs) | Ratio |\n|---|---|---|---|")
    for name, task in CASES.items():
        peer, ours = measure(task)
        print(f"| {name} | {peer * 1e6:.0f} | {ours * 1e6:.1f} | {peer / ours:.1f}x |")
