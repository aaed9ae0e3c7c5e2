"""Crafted landscapes through the real mechanism, against closed forms and whole transcripts."""

import dataclasses

import numpy as np
import pytest
import torch
from helpers import ROOT, block, final, job_for
from scipy import special, stats

from dpaudit.accountants import ridge
from dpaudit.canaries.gradient import LinearLosses
from dpaudit.core.training import Copies
from dpaudit.mechanisms import DpSgd
from dpaudit.tasks.quadratic import Quadratics

RIDGE, RATIO, SHUFFLE = (
    ROOT / "attacks" / f"{name}.toml" for name in ("landscape", "likelihood-ratio", "shuffle")
)


@pytest.mark.parametrize(
    ("drift", "deviation", "position", "expected"),
    [(0, 1, 0.5, 0.72552), (1, 1, 0.5, 1.08463), (4, 4, 0.5, 0.25482), (16, 1, 4.87718, 4.3772)],
)
def test_the_ridges_exact_epsilon(drift, deviation, position, expected):
    pushes = np.zeros((25, 2))
    pushes[0, 0] = 1
    assert ridge.epsilon(pushes, drift, position, deviation, 1e-5) == pytest.approx(
        expected, abs=2e-3
    )


def test_a_steeper_ridge_is_clipped(audit):
    plain, steep = (audit({"models": 50, "adversary.slope": s}, recipe=RIDGE) for s in (1.0, 9.0))
    np.testing.assert_allclose(steep.scores, plain.scores)


def recorded(recipe, settings):
    """The final model's scores, and each step's noisy sum [steps, R] in clip norms."""
    job = job_for(recipe, settings)
    member = np.arange(400) % 2
    versions = [member, 1 - member][: len(job.strategy.canary.at(0))]
    made = job.problem.block(
        job.strategy.canary,
        np.stack(versions, axis=1)[:, None].astype(float),
        job.schedule,
        [job.mechanism.steps],
        0,
        np.random.default_rng(0),
    )
    (release,) = job.mechanism.train(dataclasses.replace(made, threat_model="transcript"))
    sums = torch.stack(release.transcript)[..., 0].numpy() / job.mechanism.clip
    return job.strategy.attack(release).numpy()[:, 0], sums


@pytest.mark.parametrize(("adjacency", "other"), [("add-remove", 0), ("replace-one", -1)])
def test_the_last_iterate_holds_the_poisson_likelihood_ratio(adjacency, other):
    scores, sums = recorded(RATIO, {"mechanism.adjacency": adjacency})
    seen = sums.cumsum(axis=0)  # Each step also takes back the one before it.
    inside, outside = (
        np.log(0.9 * stats.norm.pdf(seen) + 0.1 * stats.norm.pdf(seen - mean)).sum(axis=0)
        for mean in (1, other)
    )
    assert np.std(scores - (inside - outside)) < 0.01 < 1 < np.std(scores)


@pytest.mark.parametrize("steps", [7, 20, 25])
def test_the_last_iterate_holds_the_shuffled_likelihood_ratio(steps):
    scores, sums = recorded(SHUFFLE, {"mechanism.sample_rate": 0.1, "mechanism.steps": steps})
    seen = (sums + 0.995e7).cumsum(axis=0)

    def world(mean):
        logs = np.pad(mean * seen - mean**2 / 2, ((0, -steps % 10), (0, 0)))
        return special.logsumexp(logs.reshape(-1, 10, 400), axis=1).sum(axis=0)

    assert np.std(scores - (world(1.995) - world(0.995))) < 0.01 < 0.3 < np.std(scores)


class CountsOnly:
    """A public stream that spends no draws on which of the identical records are taken."""

    def __init__(self):
        self.binomial = np.random.default_rng(0).binomial

    def choice(self, records, count, replace):
        return np.arange(count)

    def permutation(self, records):
        return np.arange(records)


@pytest.mark.parametrize("sampling", ["fixed", "poisson", "shuffle"])
def test_a_multiplicity_equals_explicit_copies(sampling):
    start, mechanism = torch.ones(3).double(), DpSgd(sampling=sampling, batch_size=10, steps=12)
    others = {"canary": LinearLosses(start[None]), "weights": np.arange(8).reshape(8, 1, 1) % 2}
    bowl = start.new_tensor([0.1, 0.5, 2.0])
    ends = []
    for shared in (Copies(Quadratics(bowl, start[:1]), 40), Quadratics(bowl, start.new_ones(40))):
        made = dataclasses.replace(block(start, shared, 12, **others), public=CountsOnly())
        ends.append(next(mechanism.train(made)).parameters)
    torch.testing.assert_close(*ends)
    assert not torch.allclose(
        ends[0], final(mechanism, start, Copies(LinearLosses(0 * start[None]), 40), **others)
    )
