"""What every registered mechanism and adversary promises."""

import numpy as np
import pytest
from helpers import experiment_for, job_for

import dpaudit
from dpaudit.adversaries import ADVERSARIES
from dpaudit.mechanisms import MECHANISMS, DpSgd

# A flat loss and few steps let a mechanism's default adversary come close to its accountant.
SMALL = {"models": 8000, "task": {"data": "flat", "dimension": 10}, "mechanism.steps": 2}
# The noise is given, as calibrating it under sampling takes longer than the audits.
SAMPLINGS = {
    "fixed": {"sample_rate": 0.5, "noise_multiplier": 1.0},
    "poisson": {"sample_rate": 0.5, "noise_multiplier": 0.8, "steps": 1},
    "shuffle": {"sample_rate": 0.5, "noise_multiplier": 0.5},
    "balls-in-bins": {"batches_per_epoch": 2, "noise_multiplier": 0.5},
}


@pytest.mark.parametrize(
    "name", [name for name in [*MECHANISMS, *ADVERSARIES] if name != "gradient-sequence"]
)
def test_every_mechanism_and_adversary_keeps_the_contract(name, tmp_path):
    """From its starter recipe: repeatable blocks of finite, distinct scores in both worlds."""
    (tmp_path / "starter.toml").write_text(dpaudit.init(name))
    small = {"models": 24, "mechanism.steps": 3}
    first, again = (job_for("starter.toml", small)(0) for _ in range(2))
    np.testing.assert_array_equal(first["scores"], again["scores"])
    assert np.isfinite(first["scores"]).all() and len(set(first["scores"][:, -1, 0])) > 1
    assert 0 < experiment_for("starter.toml", small).upper(3).epsilon_upper < np.inf


def assert_keeps_its_promise(audit, name, **mechanism):
    """Assert that a powerful audit passes the mechanism, and catches a quarter of its noise."""
    settings = {"mechanism": {"name": name, **mechanism}}
    honest = audit(settings, SMALL)
    assert honest.verdict == "consistent", f"{honest.verdict} at its own noise"
    assert honest.detectable_noise_ratio >= 0.6

    key = MECHANISMS[name].noise_key
    noise = honest.recipe["mechanism"][key]
    leaky = audit({f"mechanism.{key}": noise / 4, f"claim.{key}": noise}, honest.recipe)
    assert leaky.verdict == "violated", f"{leaky.verdict} at a quarter of its noise"


@pytest.mark.parametrize("name", MECHANISMS)
def test_every_mechanism_is_as_private_as_it_claims(audit, name):
    assert_keeps_its_promise(audit, name, epsilon=6.0)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_dp_sgd_is_as_private_as_it_claims_under_every_sampling(audit, sampling):
    assert_keeps_its_promise(audit, "dp-sgd", sampling=sampling, **SAMPLINGS[sampling])


class Noiseless(DpSgd):
    """DP-SGD whose privacy event claims noise that its training never adds."""

    name: str = "noiseless"

    def train(self, block):
        return DpSgd.train(self.with_noise(0.0), block)


def test_a_mechanism_that_adds_no_noise_breaks_the_contract(audit, monkeypatch):
    monkeypatch.setitem(MECHANISMS, "noiseless", Noiseless)
    with pytest.raises(AssertionError, match=r"^violated at its own noise"):
        test_every_mechanism_is_as_private_as_it_claims(audit, "noiseless")
