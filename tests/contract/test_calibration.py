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


@pytest.mark.slow_except("0.01-")
@pytest.mark.parametrize(
    ("epsilon", "adjacency"), [(0.01, "add-remove"), (0.021, "add-remove"), (1.0, "replace-one")]
)
def test_noise_that_only_a_refusal_explains_is_an_error(epsilon, adjacency):
    run = {"sample_rate": 1e-6, "steps": 10**6, "delta": 1e-12, "adjacency": adjacency}
    with pytest.raises(dpaudit.AuditError, match=r"^epsilon: no accountant can find the noise"):
        dpaudit.account(epsilon=epsilon, **run)


def test_renyi_dp_still_calibrates_at_a_tiny_delta():
    run = {"sample_rate": 0.01, "steps": 100, "delta": 1e-15}
    found = dpaudit.account(epsilon=dpaudit.account(noise_multiplier=1, **run).epsilon_upper, **run)
    assert "pld" in found.refusals and found.noise_multiplier == pytest.approx(1, rel=1e-3)
