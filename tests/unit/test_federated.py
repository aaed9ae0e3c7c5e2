"""alpha-NormEC and Clip21 against a loop over clients and closed forms."""

import math

import numpy as np
import pytest
import torch
from helpers import ROOT, block, final

import dpaudit
from dpaudit.canaries.gradient import LinearLosses
from dpaudit.core.profiles import GaussianProfile
from dpaudit.engine import gaussian_noise
from dpaudit.mechanisms import Clip21, NormEc
from dpaudit.tasks.quadratic import Quadratics

NORMEC = ROOT / "attacks" / "normec.toml"
AGGREGATE_MU = 2 * math.sqrt(50) / (2 * math.sqrt(100))


@pytest.mark.parametrize("member", [0, 1])
@pytest.mark.parametrize(
    "options",
    [
        {"alpha": 0.3, "beta": 0.4},
        {"alpha": 0.0, "beta": 0.2, "server_normalization": False, "memory_start": "gradient"},
        {"alpha": 0.1, "beta": 0.5, "noise_in_memory": True},
        {"clip": 0.6},
        {"clip": 0.6, "noise_in_memory": True},
    ],
)
def test_it_matches_a_loop_over_clients(options, member, monkeypatch):
    rng = np.random.default_rng(0)
    noises = rng.normal(size=(6, 4, 3))  # Rounds, clients, parameters.
    rounds = iter(torch.from_numpy(noises))

    def normal(_, shape, like, scale):
        each = next(rounds)[:, None]
        return scale * (each if len(shape) == 3 else each.sum(0) / 2)

    monkeypatch.setattr(gaussian_noise, "normal", normal)
    settings = {"clients": 4, "steps": 6, "noise_multiplier": 0.5, "heterogeneity": 1.0} | options
    mechanism = (NormEc if "alpha" in options else Clip21)(**settings)
    bowl, tilts, own = np.array([0.5, 1, 2]), rng.normal(size=6), np.array([0.3, -2, 1])
    ours = final(
        mechanism,
        torch.ones(3).double(),
        Quadratics(torch.from_numpy(bowl), torch.from_numpy(tilts)),
        canary=LinearLosses(torch.from_numpy(own)[None]),
        weights=[[[member]]],
        labels=np.array([2, 0, 1, 1, 0, 2]),
    )[0]

    x, beta, bound = np.ones(3), options.get("beta", 1), options.get("clip", 1)
    memories, server = np.zeros((4, 3)), np.zeros(3)
    for step in range(6):
        gradients = [bowl * x + [tilts[rows].mean(), 0, 0] for rows in ([1, 4], [2, 3], [0, 5])]
        gradients += [own] * member
        if step == 0 and options.get("memory_start"):
            memories[: len(gradients)] = gradients
            server = memories.mean(axis=0)
        server = server + beta * 0.5 * bound * noises[step].mean(axis=0)
        for client, gradient in enumerate(gradients):
            r = gradient - memories[client]
            length = np.linalg.norm(r) or 1.0
            sent = (
                r / (options["alpha"] + length)
                if "alpha" in options
                else r * min(1, bound / length)
            )
            remembered = options.get("noise_in_memory", 0) * 0.5 * bound * noises[step, client]
            memories[client] += beta * (sent + remembered)
            server = server + beta * sent / 4
        normalises = options.get("server_normalization", "alpha" in options)
        x = x - 0.1 * server / (np.linalg.norm(server) if normalises else 1)
    np.testing.assert_allclose(ours.numpy(), x, atol=1e-9)


def test_it_converges_where_normalised_averaging_stalls():
    """Two clients with the minima 3 and -3. Between them, their unit gradients cancel.

    With a vanishing beta the memories stay at zero, so each client sends its normalised gradient.
    """
    clients = Quadratics(torch.ones(1).double(), torch.tensor([3.0, -3.0]).double())

    def end(start, **settings):
        mechanism = NormEc(clients=3, noise_multiplier=0.0, server_normalization=False, **settings)
        return final(mechanism, torch.tensor([start]).double(), clients).item()

    # The server's memory is scaled by beta too, so the learning rate makes up for it.
    memoryless = {"steps": 400, "alpha": 0.0, "beta": 1e-12, "learning_rate": 1e11}
    assert end(2.0, **memoryless) == pytest.approx(2)
    assert end(3.01, **memoryless | {"steps": 1}) == pytest.approx(3.01 - 0.1 * 2 / 3)  # It moves.
    assert abs(end(2.0, steps=400, alpha=0.0)) < 0.1
    assert abs(end(2.0, steps=400, alpha=0.1)) < 1e-3


@pytest.mark.parametrize("heterogeneity", [0.0, 0.37, 1.0])
def test_every_record_goes_to_one_client(heterogeneity):
    labels, mechanism = np.arange(90) % 9, NormEc(heterogeneity=heterogeneity)
    shards = mechanism.shards(
        block(torch.ones(1), LinearLosses(torch.ones(90, 1)), 1, labels=labels)
    )
    assert sorted(np.concatenate(shards)) == list(range(90)) and set(map(len, shards)) == {10}
    assert all(len(set(labels[rows])) == 1 for rows in shards) == (heterogeneity == 1)


def test_the_accountants_follow_the_observer_and_the_leaks():
    def bounds(**settings):
        return dpaudit.account(NORMEC, {f"mechanism.{k}": v for k, v in settings.items()})

    local, aggregate = (GaussianProfile(k * AGGREGATE_MU).epsilon(1e-5) for k in (10, 1))
    assert bounds().upper_bounds == pytest.approx({"aggregate": aggregate, "local": local})
    assert bounds(noise_in_memory=True).upper_bounds == pytest.approx({"local": local})
    assert bounds(memory_start="gradient").epsilon_upper == math.inf
