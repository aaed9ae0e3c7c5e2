"""Whole audits through `dpaudit.run`."""

import numpy as np
import pytest
from torch import nn

from dpaudit import AuditError


def test_the_loss_baseline_sees_a_mislabelled_record_without_noise(audit):
    result = audit({"adversary.name": "loss", "mechanism.noise_multiplier": 0})
    assert result.auc == 1 and result.epsilon_upper == np.inf


def test_diverged_models_are_kept_and_reported(audit):
    result = audit({"mechanism.learning_rate": 1e38, "adversary.name": "loss"})
    assert len(result.scores) == 200 and "not finite" in result.findings[0]


def test_a_sweep_pays_for_its_points(audit):
    sweep = audit({"sweep": {"adversary.period": [1, 2], "mechanism.epsilon": [1.0, 4.0]}})
    assert [point.swept["adversary.period"] for point in sweep.points] == [1, 1, 2, 2]
    assert [round(point.epsilon_upper, 6) for point in sweep.points] == [1, 4, 1, 4]
    assert {point.false_alarm for point in sweep.points} == {0.001 / 4}
    assert sweep.p_value == min(1, 4 * min(point.p_value for point in sweep.points))


def test_a_sweep_multiplies_its_least_p_value(audit):
    """The claim is false, as under a true one the product is usually capped at 1."""
    sweep = audit({"sweep.mechanism.noise_multiplier": [0.5, 8.0], "claim.noise_multiplier": 8.0})
    assert 0 < sweep.p_value == 2 * sweep.points[0].p_value < sweep.false_alarm
    assert sweep.verdict == "violated"


def test_a_model_that_does_not_fit_the_data_is_blamed(audit):
    with pytest.raises(AuditError, match=r"(?s)task\.model.*shapes"):
        audit(model=nn.Linear(3, 10))
    with pytest.raises(AuditError, match="10 classes"):
        audit(model=nn.Linear(64, 3))
