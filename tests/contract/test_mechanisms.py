"""What every registered mechanism and adversary promises."""

import numpy as np
import pytest
from helpers import experiment_for, job_for

import dpaudit
from dpaudit.adversaries import ADVERSARIES
from dpaudit.mechanisms import MECHANISMS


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
    assert experiment_for("starter.toml", small).upper(3).epsilon_upper > 0
