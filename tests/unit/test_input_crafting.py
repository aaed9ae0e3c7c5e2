"""How input canaries, their starting models and their shadow runs are made."""

import numpy as np
import pytest
import torch
from helpers import CLIPBKD, job_for

import dpaudit
from dpaudit.canaries import inputs


def test_clipbkd_takes_the_last_singular_vector():
    data = torch.randn(50, 2, 3, generator=torch.Generator().manual_seed(0))
    found, flat = inputs.least_varying(data).flatten().numpy(), data.flatten(1).numpy()
    length = np.linalg.norm(flat, axis=1).mean()
    assert abs(found @ np.linalg.svd(flat).Vh[-1]) == pytest.approx(length, rel=1e-4)


def test_optimising_turns_an_ordinary_input_away_from_the_data():
    problem = job_for(CLIPBKD).problem
    data, models = problem.shared.inputs, problem.start[None]
    found = inputs.optimised(data[0], 3, problem.plain.logits, models, data, 0.5, 64.0, 100)
    assert float(found.norm() / data[0].norm()) == pytest.approx(1, rel=1e-4)
    assert (data @ found).norm() < (data @ data[0]).norm() / 5


def test_a_pretrained_start_has_small_gradients():
    losses = []
    for settings in ({}, {"adversary.pretraining": 400}):
        problem = job_for(CLIPBKD, settings).problem
        losses.append(problem.shared.losses(problem.start[None], np.arange(200)).mean())
    assert losses[1] < losses[0] / 4


def test_records_that_trained_the_start_get_no_bound():
    settings = {"adversary.pretraining": 1}
    assert dpaudit.account(CLIPBKD, settings).epsilon_upper_most_used == np.inf
    assert (
        dpaudit.account(CLIPBKD, settings | {"task.public_share": 0.5}).epsilon_upper_most_used < 10
    )


def test_shadow_runs_are_not_the_audited_ones():
    """More shadows change the attack, and no audited model."""
    few, many = (
        job_for(CLIPBKD, {"models": 20, "adversary.score": "lira", "adversary.shadows": count})(0)
        for count in (8, 16)
    )
    np.testing.assert_array_equal(few["accuracy"], many["accuracy"])
    assert not np.allclose(few["scores"], many["scores"])
