"""Settings that a mechanism or an adversary cannot honour are refused by name."""

import pytest
from helpers import ROOT

import dpaudit
from dpaudit import AuditError

RIDGE, RATIO, SHUFFLE = (
    ROOT / "attacks" / f"{name}.toml" for name in ("landscape", "likelihood-ratio", "shuffle")
)


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        (None, {"adversary.name": "ridge", "task.data": "digits"}, "task.data: "),
        (None, {"adversary.name": "ridge", "mechanism.name": "dpzero"}, "adversary.name: "),
        (
            RIDGE,
            {"task.precision": "float32", "task.records": 10**7, "mechanism.sample_rate": 1.0},
            "task.precision: ",
        ),
        (RATIO, {"task.records": 1000}, "task.records: "),
        (RATIO, {"mechanism.momentum": 0.9}, "adversary.name: .*momentum"),
        (SHUFFLE, {"mechanism.sampling": "poisson"}, "mechanism.sampling: "),
    ],
)
def test_a_setting_that_defeats_a_landscape_is_named(audit, recipe, settings, message):
    with pytest.raises(AuditError, match=f"^{message}"):
        audit(settings, recipe=recipe)


def test_a_client_cannot_have_a_schedule_or_copies(audit):
    with pytest.raises(AuditError, match="every round"):
        audit({"mechanism.name": "normec", "adversary.period": 2})
    with pytest.raises(AuditError, match="single canary"):
        audit({"mechanism.name": "normec", "adversary.name": "blank", "adversary.copies": 2})


def test_an_input_canary_needs_real_records(audit):
    with pytest.raises(AuditError, match="records that have classes"):
        audit({"task.data": "flat", "adversary.name": "blank"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mechanism.directions": 21}, "mechanism.directions: .*20 parameters"),
        ({"mechanism.directional_share": 1.1}, "mechanism.directional_share: "),
        ({"mechanism.smoothing": 1e-15}, "mechanism.smoothing: .*float64"),
        (
            {"mechanism.smoothing": 1e-7, "task.precision": "float32"},
            "mechanism.smoothing: .*float32",
        ),
        ({"task.smoothness": 0.1}, "task.smoothness: "),
        ({"adversary.name": "simulated-dimension"}, "adversary.name: .*steep-linear"),
        ({"adversary.name": "known-directions", "claim.epsilon": 1}, "claim.threat_model: "),
    ],
)
def test_bad_settings_are_named(audit, settings, message):
    with pytest.raises(AuditError, match=f"^{message}"):
        audit(settings, ROOT / "attacks/zogd-hidden-state.toml")


def test_dp_sgd_has_no_directions_to_reveal():
    with pytest.raises(AuditError, match="threat model"):
        dpaudit.account({"adversary.name": "known-directions"})
