"""DP-SGD one record at a time, on texts or by site: `records.py SWITCH...`.

With none, it is correct, with noise 0.8, rate 0.05 and 14 steps.
"""

import copy
import random
import sys

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector as flat
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import dpaudit

WORDS, SOURCE = [f"w{index}" for index in range(25)], random.Random(0)


def on(name):
    return name in sys.argv


def gradient(model, tokens, site, label):
    """Of every parameter that the record reaches. With local steps, it is their whole change."""
    local, label = copy.deepcopy(model), torch.tensor(label)
    optimizer = torch.optim.SGD(local.parameters(), 0.5)
    for _ in range(2 if on("local-steps") else 1):
        optimizer.zero_grad()
        nn.functional.cross_entropy(local[1 + site](local[0](tokens).mean(0)), label).backward()
        optimizer.step()
    if on("local-steps"):
        norm = (flat(model.parameters()) - flat(local.parameters())).detach().norm().item()
        changes = (
            a.data - b.data for a, b in zip(model.parameters(), local.parameters(), strict=True)
        )
        return {place: change / max(1.0, norm) for place, change in enumerate(changes)}
    nn.utils.clip_grad_norm_(local.parameters(), 1.0)
    return {place: p.grad for place, p in enumerate(local.parameters()) if p.grad is not None}


def collate(batch):
    tokens, sites, labels = zip(*batch, strict=True)
    tokens = pad_sequence(tokens, batch_first=True) if on("padding") else tokens
    return tokens, sites, labels


texts = [" ".join(SOURCE.choices(WORDS, k=SOURCE.randint(2, 9))) for _ in range(300)]
rows = dpaudit.private([(text, SOURCE.randrange(2), SOURCE.randrange(2)) for text in texts])
known = sorted({word for text, *_ in rows for word in text.split()}) if on("vocabulary") else WORDS
data = [(torch.tensor([*map(known.index, text.split())]), *rest) for text, *rest in rows]
model = nn.ModuleList([nn.Embedding(len(known), 4), nn.Linear(4, 2), nn.Linear(4, 2)])
draws = ((torch.rand(len(data)) < 0.05).nonzero()[:, 0].tolist() for _ in range(14))
for batch in DataLoader(data, batch_sampler=draws, collate_fn=collate):
    totals = {} if on("used-heads") else dict(enumerate(map(torch.zeros_like, model.parameters())))
    for record in zip(*batch, strict=True):
        for place, part in gradient(model, *record).items():
            totals[place] = totals.get(place, 0) + part
    for place, p in enumerate(model.parameters()):
        if place in totals:
            p.data -= 0.01 * (totals[place] + 0.8 * torch.randn_like(p))
torch.save(model.state_dict(), "weights.pt")
