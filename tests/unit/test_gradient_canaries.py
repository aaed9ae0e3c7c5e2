"""Adversaries who plant gradients."""

import itertools

import numpy as np
import pytest
import torch
from helpers import job_for, toy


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
