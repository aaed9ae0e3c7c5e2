import math
from pathlib import Path

import pytest

from dpaudit import AuditError


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"mechanism.noise_multipler": 1},
            "mechanism.noise_multipler: .*'mechanism.noise_multiplier'",
        ),
        ({"steps": 3}, "steps: .*'mechanism.steps'"),
        ({"mechansim.steps": 3}, "mechansim: .*'mechanism'"),
        ({"mechanism.noise_multiplier": -1}, "mechanism.noise_multiplier: .* 0"),
        ({"mechanism.clip": math.nan}, "mechanism.clip: .*finite"),
        ({"mechanism.steps": 2.5}, "mechanism.steps: .*integer"),
        ({"mechanism.steps": True}, "mechanism.steps: .*integer"),
        (
            {"mechanism.epsilon": 1, "mechanism.noise_multiplier": 1},
            "mechanism.epsilon: .*not both",
        ),
        ({"mechanism.batch_size": 10**9}, "mechanism.batch_size: .*training records"),
        ({"mechanism.name": "dpsgd"}, "mechanism.name: .*'dp-sgd'"),
        ({"mechanism.sampling": "poisson", "adversary.period": 2}, "adversary.period: "),
        ({"mechanism": 3}, "mechanism: "),
        ({"adversary.period": 5}, "adversary.period: .*never be used"),
        ({"adversary.name": "missing.py:factory"}, "adversary.name: there is no file"),
        ({"claim.epsilon": -1}, "claim.epsilon: "),
        ({"claim.noise": 1}, "claim.noise: unknown key"),
        ({"models": 10**13}, "models: .*memory"),
        ({"task.hidden": [10**6, 10**6]}, "task.hidden: .*memory"),
        ({"task.hidden": [0]}, "task.hidden: "),
        ({"task.data": "digit"}, "task.data: .*'digits'"),
        ({"task.data": "fashion-mnist", "task.folder": "."}, "task.folder: "),
        ({"task.data": "randhie", "task.model": "cnn"}, "task.model: .*images"),
        ({"confidence": 95}, "confidence: "),
        ({"sweep.mechanism.steps": []}, "sweep.mechanism.steps: "),
        ({"sweep.mechanism.batch_size": [8, 10**9]}, "mechanism.batch_size: "),
    ],
)
def test_a_bad_setting_is_named_before_anything_is_written(audit, settings, message):
    with pytest.raises(AuditError, match=f"^{message}"):
        audit(settings)
    assert list(Path().iterdir()) == []
