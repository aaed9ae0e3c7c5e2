"""`dpaudit.account` finds the noise that just meets a target epsilon."""

import pytest
from helpers import ROOT

import dpaudit


@pytest.mark.parametrize("rate", [1.0, 0.2])
def test_calibration_meets_its_target_from_below(rate):
    result = dpaudit.account(epsilon=4.0, sample_rate=rate, steps=250)
    assert 3.999 < result.epsilon_upper <= 4
    if rate == 1:
        assert result.noise_multiplier == pytest.approx(17.094669818820897, rel=1e-8)


RECIPE = ROOT / "attacks/balls-in-bins.toml"


def test_calibration_uses_these_accountants():
    assert (
        0.999
        < dpaudit.account(
            RECIPE, {"mechanism.epsilon": 1.0, "mechanism.batches_per_epoch": 4}
        ).epsilon_upper
        <= 1
    )
