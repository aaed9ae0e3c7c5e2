"""Adversaries who plant gradients."""

import itertools

import numpy as np
import pytest
import torch
from helpers import job_for, toy

from dpaudit.canaries.gradient import LinearLosses
from dpaudit.core.training import Clipping


@pytest.mark.parametrize(
    ("simulation", "ranking"),
    list(itertools.product(["noisy", "noiseless"], ["per-step", "final"])),
)
def test_the_simulation_finds_a_feature_that_is_always_zero(simulation, ranking):
    inputs, targets = toy()
    inputs[:, 2] = 0
    adversary = {"simulation": simulation, "ranking": ranking}
    job = job_for({"task.model": "linear", "adversary": adversary}, data=(inputs, targets))
    assert "weight[0, 2]" in job.strategy.description


def test_a_sequence_of_gradients_is_inserted_in_order(audit):
    gradients = np.zeros((2, 10))
    gradients[0, 3], gradients[1, 7] = 0.25, 9.0
    np.save("gradients.npy", gradients)
    adversary = {"name": "gradient-sequence", "path": "gradients.npy", "period": 2}
    settings = {"task.model": "linear", "adversary": adversary, "mechanism.noise_multiplier": 0}
    result = audit(settings, data=(torch.zeros(128, 4), torch.arange(128) % 2))
    expected = 0.1 / 128 * (0.25**2 + 0.5**2) / 0.5  # The direction is in clip norms.
    np.testing.assert_allclose(result.scores, expected * result.member, atol=1e-7)


@pytest.mark.parametrize("heights", [[3.0], [0.2, -4.0], [0.0, 1.0], [1.0, -2.0, 0.1, 5.0, -0.3]])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_gradients_on_one_coordinate_are_clipped_and_weighted(heights, is_weighted):
    slopes, rows = torch.zeros(len(heights), 40), np.arange(len(heights))[::-1].copy()
    slopes[:, 7] = torch.tensor(heights)
    weights = np.random.default_rng(0).integers(3, size=(5, len(rows))).astype(np.float32)
    total, expected = torch.ones(5, 40), np.ones((5, 40))
    clipping = Clipping(0.5, weights if is_weighted else None)
    LinearLosses(slopes).add_gradients(torch.zeros(5, 40), rows, clipping, total)
    expected[:, 7] += (weights if is_weighted else 0 * weights + 1) @ np.clip(heights, -0.5, 0.5)[
        rows
    ]
    np.testing.assert_allclose(total, expected, atol=1e-6)
