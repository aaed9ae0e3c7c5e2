"""Training with a claim about users: `users.py SWITCH...`.

With none, it samples and clips whole users correctly, with noise 0.8, rate 0.05 and 14 steps.
"""

import copy
import sys

import pandas as pd
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import DataLoader, TensorDataset

import dpaudit

SWITCHES = set(sys.argv[1:])
USERS, RATE = 80, 0.05


def clipped(x, y):
    """What some local steps on these rows add to the weights."""
    local = copy.deepcopy(model)
    optimizer = torch.optim.SGD(local.parameters(), 0.5)
    for inputs, labels in DataLoader(TensorDataset(x, y), 4, shuffle=True):
        optimizer.zero_grad()
        cross_entropy(local(inputs), labels).backward()
        optimizer.step()
    update = (parameters_to_vector(local.parameters()) - weights).detach()
    return update / (update.norm() / 0.2).clamp(min=1)


users = torch.arange(USERS).repeat_interleave(torch.arange(USERS) % 5 + 1)
x = torch.randn(len(users), 6, generator=torch.Generator().manual_seed(1))
y = (x[:, 0] > x[:, 1]).long()
if "file" in SWITCHES:
    table = pd.read_csv("rows.csv")
    users = torch.tensor(pd.factorize(table.pop("user"), sort=True)[0])
    y, x = torch.tensor(table.pop("label").to_numpy()), torch.tensor(table.to_numpy()).float()
elif "clients" not in SWITCHES:
    x, y = dpaudit.private(x, y, unit=users)
clients = [(x[users == user], y[users == user]) for user in users.unique()]
if "clients" in SWITCHES:
    clients = dpaudit.private(clients)
if "centred" in SWITCHES:  # Within one user, rows may depend on each other.
    clients = [(x - 0.5 * x.mean(0), y) for x, y in clients]
model = nn.Linear(6, 2)
for _ in range(14):
    weights = parameters_to_vector(model.parameters()).detach()
    if "rows" in SWITCHES:
        rows = torch.rand(len(y)) < RATE
        parts = zip(x[rows].split(1), y[rows].split(1), strict=True)
    elif "everyone" in SWITCHES:
        parts = clients
    else:
        parts = [clients[user] for user in (torch.rand(USERS) < RATE).nonzero()[:, 0]]
    if "by-row" in SWITCHES:
        parts = [row for x, y in parts for row in zip(x.split(1), y.split(1), strict=True)]
    total = sum((clipped(*part) for part in parts), torch.zeros_like(weights))
    noised = total + 0.8 * 0.2 * torch.randn_like(total)
    vector_to_parameters(weights + noised / (USERS * RATE), model.parameters())
torch.save(model.state_dict(), "weights.pt")
