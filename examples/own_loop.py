"""A hand-written torch loop that builds its own model, audited with the gauge in one run.

    python examples/own_loop.py

The two lines marked below are all that the audit adds.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.utils.data import TensorDataset, default_collate

import dpaudit

CLAIM = {"noise_multiplier": 0.8, "sample_rate": 0.01, "steps": 300}
CLIP, LEARNING_RATE = 1.0, 0.02


def train(model, dataset):
    def loss(weights, x, y):
        return nn.functional.cross_entropy(functional_call(model, weights, x[None]), y[None])

    weights = {name: p.detach() for name, p in model.named_parameters()}
    for _ in range(CLAIM["steps"]):
        rows = (torch.rand(len(dataset)) < CLAIM["sample_rate"]).nonzero()[:, 0].tolist()
        totals = dict.fromkeys(weights, 0)
        if rows:
            batch = default_collate([dataset[row] for row in rows])
            each = vmap(grad(loss), (None, 0, 0))(weights, *batch)
            norms = sum(g.flatten(1).square().sum(1) for g in each.values()).sqrt()
            factors = CLIP / norms.clamp(min=CLIP)
            totals = {name: torch.tensordot(factors, g, 1) for name, g in each.items()}
        for name, w in weights.items():
            noise = CLAIM["noise_multiplier"] * CLIP * torch.randn_like(w)
            w -= LEARNING_RATE * (totals[name] + noise)


if __name__ == "__main__":
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    dataset, model = TensorDataset(images.float() / 16, labels), nn.Linear(64, 10)
    dataset = dpaudit.plant(dataset, "secret.npz", "gauge", model=model, **CLAIM)  # Before.
    train(model, dataset)
    print(dpaudit.audit_checkpoint("secret.npz", model, **CLAIM))  # After.
