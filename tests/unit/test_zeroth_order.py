"""Noisy-ZOGD, DPZero and PAZO against one-model loops."""

import copy
import math

import numpy as np
import pytest
import torch
from helpers import final
from torch import nn
from torch.nn import functional as F

from dpaudit.engine import gaussian_noise
from dpaudit.engine.dispatch import stack
from dpaudit.engine.network import NetworkRecords
from dpaudit.mechanisms import DpZero, NoisyZogd, Pazo

VARIANTS = ["mix", "subspace", "orthonormal-subspace", "select", "fisher"]


class Case:
    """Ten records and a canary under a small network, with every draw of noise recorded."""

    def __init__(self, monkeypatch):
        torch.manual_seed(0)
        self.module = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
        self.x, self.y = torch.randn(17, 3, dtype=torch.float64), torch.randint(2, (17,))
        self.network = stack(self.module, self.x, self.y)[0]
        self.start, self.drawn = self.network.layout.flatten(self.module), []

        def normal(_, shape, like, scale=1.0):
            self.drawn.append(torch.randn(shape, dtype=like.dtype))
            return scale * self.drawn[-1]

        monkeypatch.setattr(gaussian_noise, "normal", normal)

    def train(self, mechanism):
        shared, canary, public = (
            NetworkRecords(self.network, self.x[rows], self.y[rows])
            for rows in (slice(10), slice(10, 11), slice(11, 17))
        )
        weights = [[[0]], [[1]]]
        return final(
            mechanism, self.start, shared, canary=canary, weights=weights, public_records=public
        )[1]

    def draw(self):
        return self.drawn.pop(0)[1]

    def at(self, w):
        module = copy.deepcopy(self.module)
        nn.utils.vector_to_parameters(w, module.parameters())
        return module

    def losses(self, w, rows):
        return F.cross_entropy(self.at(w)(self.x[rows]), self.y[rows], reduction="none").detach()

    def slopes(self, w, u, rows, clip):
        ahead, behind = self.losses(w + 1e-3 * u, rows), self.losses(w - 1e-3 * u, rows)
        return ((ahead - behind) / 2e-3).clamp(-clip, clip).sum()

    def gradient(self, w, rows):
        module = self.at(w)
        loss = F.cross_entropy(module(self.x[rows]), self.y[rows])
        return nn.utils.parameters_to_vector(torch.autograd.grad(loss, module.parameters()))


@pytest.mark.parametrize("orthonormal", [True, False])
def test_noisy_zogd_matches_a_one_model_loop(orthonormal, monkeypatch):
    case, rows = Case(monkeypatch), [*range(9), 10]
    settings = {"directions": 3, "noise_std": 0.2, "directional_share": 0.3, "learning_rate": 0.7}
    ours = case.train(
        NoisyZogd(
            steps=5,
            clip=0.1,
            radius=1.5,
            orthonormal=orthonormal,
            adjacency="add-remove",
            **settings,
        )
    )
    w = case.start / max(1, case.start.norm() / 1.5)
    for _ in range(5):
        basis = []
        for u in case.draw():  # Gram-Schmidt.
            u = u - sum((u @ b) * b for b in basis if orthonormal)
            basis.append(u / u.norm())
        a, z = case.draw() * 0.2 * math.sqrt(0.3), case.draw() * 0.2 * math.sqrt(0.7)
        step = sum(
            (a[k] / math.sqrt(3) - case.slopes(w, u, rows, 0.1) / 10 / 3) * u
            for k, u in enumerate(basis)
        )
        w = w + 0.7 * (step + z / math.sqrt(len(w)))
        w = w / max(1, w.norm() / 1.5)
    torch.testing.assert_close(ours, w)


@pytest.mark.parametrize("variant", [None, *VARIANTS])
def test_dpzero_and_pazo_match_a_one_model_loop(variant, monkeypatch):
    case, rows, clip = Case(monkeypatch), list(range(11)), 0.7
    settings = {
        "steps": 6,
        "batch_size": 10,
        "directions": 2,
        "noise_multiplier": 0.3,
        "clip": clip,
    }
    settings |= {"learning_rate": 0.4, "smoothing": 1e-3}
    ours = case.train(Pazo(variant=variant, **settings) if variant else DpZero(**settings))
    w, d = case.start, len(case.start)

    def private(total, noise, queries):
        return (total + noise * math.sqrt(queries) * clip * 0.3) / 10

    def score(g, noise):
        return private(case.losses(w - 0.4 * g, rows).clamp(-clip, clip).sum(), noise, 4)

    for _ in range(6):
        public = torch.stack([case.gradient(w, [i, i + 1]) for i in (11, 13, 15)])
        if variant == "select":
            scored = [(score(g, n), g) for g, n in zip(public, case.draw(), strict=True)]
            extra = min(scored, key=lambda pair: pair[0])[1] + 0.01 * case.draw()[0]
            scored.append((score(extra, case.draw()[0]), extra))
            w = w - 0.4 * min(scored, key=lambda pair: pair[0])[1]
            continue
        directions, fisher = case.draw(), (public**2).mean(0)
        if variant == "mix":
            directions = directions / d**0.25
        elif variant == "subspace":
            directions = directions @ F.normalize(public)
        elif variant == "orthonormal-subspace":
            directions = directions @ torch.from_numpy(np.linalg.qr(public.numpy().T).Q.T)
        elif variant == "fisher":
            directions = directions / (fisher / fisher.mean() + 1).sqrt()
        pairs = zip(directions, case.draw(), strict=True)
        g = sum(private(case.slopes(w, u, rows, clip), noise, 2) * u for u, noise in pairs) / 2
        w = w - 0.4 * ((g + case.gradient(w, list(range(11, 17)))) / 2 if variant == "mix" else g)
    torch.testing.assert_close(ours, w)
