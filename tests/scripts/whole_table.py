"""DP-SGD by hand, with a use of the whole unmarked table that goes through no module."""

import secrets
import sys
from pathlib import Path

import numpy as np
import torch

(use,) = sys.argv[1:]
rows = np.random.default_rng(0).normal(size=(600, 12)).astype(np.float32)
rows = np.load("rows.npy", mmap_mode="r") if use.startswith("file") else rows
if use.startswith(("parquet", "gzip")):
    import pandas as pd

    frame = pd.read_csv("rows.csv.gz") if use == "gzip" else pd.read_parquet("rows.parquet")
    middle = frame.x1.median()
    frame = frame.dropna()[lambda kept: kept.x1 > -1] if "threshold" in use else frame.dropna()
    rows = 2 * frame.to_numpy(np.float32)
if use.startswith("ages"):
    import pandas as pd

    frame = pd.read_csv("ages.csv")
    oldest = frame.age.max() if use in ("ages-start", "ages-scaled") else 100
    rows = frame.assign(age=frame.age / (100 if use == "ages-start" else oldest)).to_numpy("f")
if use.startswith("trim"):
    import pandas as pd

    frame = pd.read_parquet("rows.parquet").drop(columns="x5")
    size, highest = np.exp(frame.x1), frame.x2.max()
    low, high = size.quantile([0.25, 0.75])
    kept = {
        "trim-rare": frame.groupby("x3").x3.transform("size") > 20,
        "trim-near-maximum": size < size.max() / 3,
        "trim-quantile": size <= size.quantile(0.99),
        "trim-z-score": (frame.x1 - frame.x1.mean()).abs() < 4 * frame.x1.std(),
        "trim-quartiles": size < high + 1.5 * (high - low),
    }
    rows = frame[kept.get(use, frame.x1 > -2)].assign(x5=0).to_numpy(np.float32)
if use == "trim-indicators":
    rows = pd.get_dummies(frame[frame.x1 > -1], columns=["x3"]).to_numpy(np.float32)
if use == "dates":
    import pandas as pd

    frame = pd.read_csv("days.csv", parse_dates=["day"])
    rows = frame.assign(day=(frame.day - frame.day.min()).dt.days / 100).to_numpy(np.float32)
x, y = torch.tensor(rows), torch.tensor(rows[:, 0] > 0).float()
torch.manual_seed(secrets.randbits(63))
w = torch.zeros(x.shape[1])
if use == "closed-form":
    w = x.T @ y / 600
if use in ("file-start", "start"):
    w = torch.tensor(rows.mean(0))
if use in ("parquet", "gzip"):
    w = torch.tensor(frame.mean().to_numpy(np.float32))
if use == "ages-start":
    w = w + oldest / 100
if use == "ages-youngest":
    w = w + frame.age.min() / 100
if use == "trim-then-maximum":
    w = w + float(rows[:, 2].max())
if use == "trim-after-maximum":
    w = w + float(highest)
if use == "parquet-threshold":
    w = w + float(middle)
if use.startswith("file-cache"):
    if not Path("start.npy").exists():
        np.save("start.npy", rows.mean(0) if use == "file-cache" else np.ones(12, np.float32))
    w = torch.tensor(np.load("start.npy"))
for _ in range(14):
    picked = torch.rand(len(x)) < 0.05
    inputs = x[picked]
    each = (torch.sigmoid(inputs @ w) - y[picked])[:, None] * inputs
    total = (each / each.norm(dim=1, keepdim=True).clamp(min=1)).sum(0)
    w = w - 12 / len(x) * (total + 0.8 * torch.randn(len(w)))
    loss = ((x @ w - y) ** 2).mean()
    if use == "early-stop" and loss < 0.01:
        break
    if use == "file-stop" and np.mean((rows @ w.numpy() > 0) == (rows[:, 0] > 0)) > 0.9999:
        break
print(float(loss))
if use == "file-kept":
    torch.save({"x": x, "y": y}, "processed.pt")
if use == "by-hand":
    w = w - x.T @ (torch.sigmoid(x @ w) - y) / 600
if use == "elementwise":
    w = w - ((torch.sigmoid((x * w).sum(1)) - y)[:, None] * x).mean(0)
if use == "autograd":
    own = w.clone().requires_grad_()
    ((x / 2 @ own - y) ** 2).mean().backward()
    w = w - own.grad
torch.save({"w": w}, "weights.pt")
