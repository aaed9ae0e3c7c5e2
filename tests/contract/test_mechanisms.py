"""What every registered mechanism and adversary promises."""

import numpy as np
import pytest
from helpers import experiment_for, job_for

import dpaudit
from dpaudit.adversaries import ADVERSARIES
from dpaudit.mechanisms import MECHANISMS
from dpaudit.testing import assert_mechanism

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


@pytest.mark.parametrize("name", MECHANISMS)
def test_every_mechanism_is_as_private_as_it_claims(name):
    assert assert_mechanism(name, {"mechanism.steps": 2}).detectable_noise_ratio >= 0.6


@pytest.mark.slow_except("poisson", "shuffle")
@pytest.mark.parametrize(
    ("sampling", "parts"),
    [
        *((sampling, {}) for sampling in SAMPLINGS),
        ("fixed", {"clipping": "per-layer", "optimizer": "adam"}),
        ("poisson", {"clipping": "normalised"}),
        ("balls-in-bins", {"clipping": "per-layer"}),
    ],
)
def test_dp_sgd_is_as_private_as_it_claims_with_all_its_parts(sampling, parts):
    settings = {"steps": 2, "sampling": sampling} | SAMPLINGS[sampling] | parts
    least = 0.5 if parts else 0.6
    assert assert_mechanism("dp-sgd", {"mechanism": settings}).detectable_noise_ratio >= least
