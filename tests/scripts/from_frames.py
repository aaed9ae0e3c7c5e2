"""Opacus on part of a data frame that comes from no file. A test may fill in the comment."""

import numpy as np
import pandas as pd
import torch
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, Subset, TensorDataset

frame = pd.DataFrame(np.random.default_rng(0).normal(size=(700, 12)))
labels = (frame[0] > 0.5).astype(int)
data = TensorDataset(torch.tensor(frame.to_numpy()).float(), torch.tensor(labels.to_numpy()))
model = torch.nn.Linear(12, int(labels.max()) + 1)
# USE
model, optimizer, loader = PrivacyEngine().make_private(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), 0.1),
    data_loader=DataLoader(Subset(data, range(600)), 30),
    noise_multiplier=0.8,
    max_grad_norm=1.0,
)
for _, (x, y) in zip(range(14), loader, strict=False):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
torch.save(model.state_dict(), "weights.pt")
