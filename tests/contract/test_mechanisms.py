"""What every registered mechanism and adversary promises."""

import numpy as np
import pytest

import dpaudit
from dpaudit.adversaries import ADVERSARIES
from dpaudit.game.blocks import Job
from dpaudit.mechanisms import MECHANISMS
from dpaudit.recipes import loading
from dpaudit.recipes.experiment import Experiment
from dpaudit.tasks.settings import Supplied


@pytest.mark.parametrize(
    "name", [name for name in [*MECHANISMS, *ADVERSARIES] if name != "gradient-sequence"]
)
def test_every_mechanism_and_adversary_keeps_the_contract(name, tmp_path):
    """From its starter recipe: repeatable blocks of finite, distinct scores in both worlds."""
    (tmp_path / "starter.toml").write_text(dpaudit.init(name))
    recipe = loading.load("starter.toml", {"models": 24, "mechanism.steps": 3}).recipes[0]
    experiment = Experiment.of(recipe, Supplied())
    first, again = Job.of(experiment)(0), Job.of(experiment)(0)
    np.testing.assert_array_equal(first["scores"], again["scores"])
    assert np.isfinite(first["scores"]).all() and len(set(first["scores"][:, -1, 0])) > 1
    assert experiment.upper(3).epsilon_upper > 0
