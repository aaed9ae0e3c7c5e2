"""The gauge on real Opacus training, and its level, interval and power on simulated runs.

    python benchmarks/gauge.py cnn --seeds 2     # needs Fashion-MNIST
    python benchmarks/gauge.py lora --seeds 1    # downloads distilgpt2
    python benchmarks/gauge.py simulated

Each seed trains on one thread: without the gauge, with it, and with it and too little noise. The
learning rate decays linearly. Times are the processor's, for the training loop alone.
"""

import argparse
import dataclasses
import math
import runpy
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, TensorDataset

import dpaudit
from dpaudit.core.events import GaussianEvent
from dpaudit.gauge.design import Gauge
from dpaudit.tasks import data, models

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))
import simulation  # noqa: E402

NOISE = 0.8


class Cnn:
    """The built-in CNN on Fashion-MNIST with Adam. Accuracy is on the 10,000 test images."""

    shares, batches, epochs = (0.85, 0.75), 235, 3

    def load(self):
        def pictures(part):
            x, y = (
                torch.tensor(data._idx(data._FASHION_MNIST, f"{part}-{name}-ubyte"))
                for name in ("images-idx3", "labels-idx1")
            )
            return TensorDataset(x / 255, y.long())

        return models.cnn((28, 28), 10, [32]), pictures("train"), pictures("t10k")

    def train(self, model, dataset, noise):
        engine = PrivacyEngine()
        private, optimizer, loader = engine.make_private(
            module=model,
            optimizer=torch.optim.Adam(model.parameters(), 3e-3),
            data_loader=DataLoader(dataset, math.ceil(len(dataset) / self.batches)),
            noise_multiplier=noise,
            max_grad_norm=1.0,
        )
        rates = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, self.epochs * self.batches)
        for _ in range(self.epochs):
            for x, y in loader:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(private(x), y).backward()
                optimizer.step()
                rates.step()
        return engine.accountant.history[0][1:]

    def accuracy(self, model, held_out):
        x, y = held_out.tensors
        return float((model(x).argmax(1) == y).float().mean())


class Lora:
    """examples/language_model.py, under the Trainer. Accuracy is on held-out tokens."""

    shares, batches, epochs = (0.7,), 50, 3

    def __init__(self):
        self.example = runpy.run_path(str(ROOT / "examples/language_model.py"))

    def load(self):
        return self.example["load"](tiny=False)

    def train(self, model, dataset, noise):
        return self.example["fine_tune"](model, dataset, noise, self.epochs)

    def accuracy(self, model, held_out):
        right = [
            model(input_ids=batch["input_ids"]).logits[:, :-1].argmax(2) == batch["labels"][:, 1:]
            for batch in DataLoader(held_out, 100)
        ]
        return float(torch.cat(right).float().mean())


def trained(task, seed, share, gauged):
    """One run's seconds, accuracy and result."""
    torch.manual_seed(seed)
    model, dataset, held_out = task.load()
    with tempfile.TemporaryDirectory() as folder:
        manifest, result = Path(folder, "secret.npz"), None
        if gauged:
            plan = {"sample_rate": 1 / task.batches, "steps": task.batches * task.epochs}
            dataset = dpaudit.plant(
                dataset, manifest, "gauge", model=model, noise_multiplier=NOISE, seed=seed, **plan
            )
        began = time.process_time()
        rate, steps = task.train(model, dataset, share * NOISE)
        seconds = time.process_time() - began
        if gauged:
            claim = {"noise_multiplier": NOISE, "sample_rate": rate, "steps": steps}
            result = dpaudit.audit_checkpoint(manifest, model, **claim)
    with torch.no_grad():
        return seconds, task.accuracy(model.eval(), held_out), result


def real(task, seeds):
    print(
        "| Seed | Gauge | Real noise | Seconds | Accuracy | Verdict | p | Apparent | Would catch |"
    )
    print("|---" * 9 + "|")
    for seed in seeds:
        for index, share in enumerate([1, 1, *task.shares]):
            seconds, accuracy, result = trained(task, 4 * seed + index, share, gauged=index > 0)
            size = result and f"{result.gauge.records:,} records, {result.gauge.weights:,} weights"
            cells = [seed, size, f"{share * NOISE:.2f}", f"{seconds:.0f}", f"{accuracy:.2%}"]
            if result:
                cells += [result.verdict, f"{result.p_value:.1g}"]
                cells += [f"{result.apparent_noise_multiplier:.3f}"]
                cells += [f"{result.detectable_noise_ratio:.1%}"]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


def simulated(runs):
    event, gauge, rng = GaussianEvent(0.8, 50, 0.01), Gauge(300, 4096), np.random.default_rng(0)
    ratio = gauge.shift((event,)) / gauge.detectable_shift((event,), 0.001)
    short = dataclasses.replace(event, noise_multiplier=ratio * event.noise_multiplier)
    at_5_percent, allowed = (gauge.allowed((event,), level) for level in (0.05, 0.001))
    print(f"| Of {runs:,} | Rejected at 5% | Interval holds the noise | Caught at {ratio:.0%} |")
    print("|---" * 4 + "|")
    for name, training in simulation.TRAININGS.items():
        correct = [training.reading(rng, gauge, event) for _ in range(runs)]
        intervals = (one.apparent_noise(event).interval(0.05) for one in correct)
        cells = [name, sum(one.winnings > at_5_percent for one in correct)]
        cells.append(sum(low <= event.noise_multiplier <= high for low, high in intervals))
        cells.append(
            sum(training.reading(rng, gauge, short).winnings > allowed for _ in range(runs))
        )
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["cnn", "lora", "simulated"])
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--runs", type=int, default=1000)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if options.study == "simulated":
        simulated(options.runs)
    else:
        real(Cnn() if options.study == "cnn" else Lora(), range(options.seeds))
