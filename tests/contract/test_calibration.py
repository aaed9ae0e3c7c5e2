"""`dpaudit.account` finds the noise that just meets a target epsilon."""

import pytest
from helpers import BALLS_IN_BINS

import dpaudit


@pytest.mark.parametrize("rate", [1.0, 0.2])
def test_calibration_meets_its_target_from_below(rate):
    result = dpaudit.account(epsilon=4.0, sample_rate=rate, steps=250)
    assert 3.999 < result.epsilon_upper <= 4
    if rate == 1:
        assert result.noise_multiplier == pytest.approx(17.094669818820897, rel=1e-8)


def test_calibration_uses_these_accountants():
    assert (
        0.999
        < dpaudit.account(
            BALLS_IN_BINS, {"mechanism.epsilon": 1.0, "mechanism.batches_per_epoch": 4}
        ).epsilon_upper
        <= 1
    )
