"""DP-SGD by hand, with a use of the whole unmarked table that goes through no module."""

import secrets
import sys

import numpy as np
import torch

(use,) = sys.argv[1:]
rows = np.random.default_rng(0).normal(size=(600, 12)).astype(np.float32)
rows = np.load("rows.npy") if use.startswith("file") else rows
if use == "parquet":
    import pandas as pd

    rows = pd.read_parquet("rows.parquet").to_numpy()
x, y = torch.tensor(rows), torch.tensor(rows[:, 0] > 0).float()
torch.manual_seed(secrets.randbits(63))
w = torch.zeros(12)
if use == "closed-form":
    w = x.T @ y / 600
if use in ("file-start", "parquet"):
    w = torch.tensor(rows.mean(0))
for _ in range(14):
    picked = torch.rand(600) < 0.05
    inputs = x[picked]
    each = (torch.sigmoid(inputs @ w) - y[picked])[:, None] * inputs
    total = (each / each.norm(dim=1, keepdim=True).clamp(min=1)).sum(0)
    w = w - 0.02 * (total + 0.8 * torch.randn(12))
    loss = ((x @ w - y) ** 2).mean()
    if use == "early-stop" and loss < 0.01:
        break
    if use == "file-stop" and np.mean((rows @ w.numpy() > 0) == (rows[:, 0] > 0)) > 0.9999:
        break
print(float(loss))
if use == "by-hand":
    w = w - x.T @ (torch.sigmoid(x @ w) - y) / 600
if use == "autograd":
    own = w.clone().requires_grad_()
    ((x / 2 @ own - y) ** 2).mean().backward()
    w = w - own.grad
torch.save({"w": w}, "weights.pt")
