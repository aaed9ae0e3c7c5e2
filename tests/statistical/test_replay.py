"""The replay attack, against the likelihood ratio of an observer who saw every noisy sum."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import job_for, rng

from dpaudit.mechanisms.oracle import Oracle

TASK = {"hidden": [8], "records": 200, "public_share": 0.05}
ZOGD = {"name": "noisy-zogd", "directions": 4, "learning_rate": 30.0, "noise_std": 0.02}


class Insider(Oracle):
    """It scores each step from the noise that the step really had."""

    def __init__(self, block):
        super().__init__(block)
        self.block, self.score = block, 0

    def slopes(self, query, noised):
        answer = super().slopes(query, noised)
        known = query.sums([part for part in query.parts if part.records is self.block.shared])
        signs = (query.directions @ self.block.canary.at(0).slopes[0]).sign()
        self.score += ((answer / query.unit - known) * signs).sum(1)
        return answer


@pytest.mark.parametrize(
    ("mechanism", "least"),
    [
        ({"name": "dpzero", "momentum": 0.5, "weight_decay": 0.1, "schedule": "linear"}, 0.99),
        (ZOGD | {"directional_share": 1.0}, 0.99),
        (ZOGD | {"directional_share": 1.0, "radius": 2.0}, 0.99),
        (ZOGD | {"directional_share": 0.9}, 0.85),
        ({"name": "pazo", "variant": "mix"}, 0.99),
        ({"name": "pazo", "variant": "fisher"}, 0.99),
        ({"name": "pazo", "variant": "subspace"}, 0.5),
    ],
)
def test_a_replay_finds_what_an_insider_would(mechanism, least):
    noise = {} if "noise_std" in mechanism else {"noise_multiplier": 2.0}
    settings = {"steps": 20, "smoothing": 0.01} | noise | mechanism
    job = job_for({"task": TASK, "mechanism": settings, "adversary.name": "replay"})
    weights = np.zeros((40, 1, len(job.strategy.canary.at(0))))
    block = job.problem.block(job.strategy.canary, weights, job.schedule, [20], job.seed, rng(0))
    insider = Insider(block := replace(block, threat_model="known-directions"))
    with torch.no_grad():
        (release,) = job.mechanism.run(block, insider)
        assert np.corrcoef(job.strategy.attack(release), insider.score)[0, 1] > least


@pytest.mark.slow
def test_select_is_caught_over_many_steps_at_a_fifth_of_its_noise(audit):
    mechanism = {"name": "pazo", "variant": "select", "steps": 25, "noise_multiplier": 1.0}
    settings = {"task": TASK, "mechanism": mechanism, "claim.noise_multiplier": 5.0}
    result = audit(settings, {"models": 300, "adversary.name": "replay"})
    assert result.verdict == "violated" and "only which candidate won" in str(result.warnings)


def test_secret_directions_that_find_little_are_explained(audit):
    mechanism = {"name": "dpzero", "sample_rate": 1.0, "steps": 10, "noise_multiplier": 2.0}
    result = audit({"mechanism": mechanism, "task.model": "linear"}, {"models": 600})
    assert result.verdict == "inconclusive" and "'replay'" in result.cause
    assert float(result.cause.partition("own slopes are ")[2].split()[0]) > 5
