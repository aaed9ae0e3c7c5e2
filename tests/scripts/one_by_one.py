"""DP-SGD by hand that fetches each record by itself: `one_by_one.py CONTAINER USE`."""

import random
import sys

import numpy as np
import torch
from torch.utils.data import Dataset, TensorDataset


class Mixed(Dataset):
    """Only its labels are in an array."""

    def __len__(self):
        return len(rows)

    def __getitem__(self, row):
        return torch.tensor(listed[row]), torch.tensor(labels[row])


container, use = sys.argv[1:]
with open("rows.bin" if use == "prior" else "rows.npz", "rb") as file:
    stored = dict(np.load(file))
rows = stored["rows"][stored["train"]]
rows, y = rows[:, :-1], torch.tensor(rows[:, -1])
if use == "quantile":
    rows[:, 3] = np.minimum(rows[:, 3], np.quantile(rows[:, 3], 0.98))
listed, labels = rows.tolist(), np.array(y.tolist(), np.float32)
x, model = 5 * torch.tensor(rows), torch.nn.Linear(12, 1)
data = list(zip(x, y, strict=True)) if container == "list" else TensorDataset(x, y)
if container == "mixed":
    data = Mixed()
if use == "start":
    model.bias.data[:] = float(rows.mean())
if use == "prior":
    model.bias.data[:] = sum(float(label) for _, label in data) / len(data)
weight = (1 - y).sum() / y.sum() if use == "class-weight" else None
for _ in range(14):
    if use == "shuffled":
        random.shuffle(data)
    totals = [torch.zeros_like(p) for p in model.parameters()]
    for i in torch.nonzero(torch.rand(len(data)) < 0.05).flatten().tolist():
        features, label = (x[i], y[i]) if container == "tensor" else data[i]
        loss = torch.nn.BCEWithLogitsLoss(pos_weight=weight)(model(features[None])[0, 0], label)
        parts = torch.autograd.grad(loss, list(model.parameters()))
        factor = (1 / (sum(g.square().sum() for g in parts).sqrt() + 1e-9)).clamp(max=1)
        for total, g in zip(totals, parts, strict=True):
            total += factor * g
    for p, total in zip(model.parameters(), totals, strict=True):
        p.data -= 0.001 * (total + 0.8 * torch.randn_like(p))
torch.save(model.state_dict(), "weights.pt")
