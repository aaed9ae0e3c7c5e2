"""The premises of a script's check, on ledgers that are written by hand."""

import math

import pytest
from ledgers import judged, runs

from dpaudit.tracing.watch import forms


def statuses(shift, weights=b"w", deviations=(1.0,), repeats=True):
    found = judged(runs(shift, weights, deviations), repeats)
    return {name: status for name, status in found.statuses.items() if status != "holds"}


@pytest.mark.parametrize(
    ("shift", "expected"),
    [
        (lambda role: [1.0], {}),
        (lambda role: [0.5], {}),
        (lambda role: [1.01**2], {"noise": "fails"}),
        (lambda role: [4.0 if role.place == 1 else 1.0], {"sensitivity": "fails"}),
        (lambda role: [0.01 * role.gain], {"sensitivity": "unsettled"}),
        (lambda role: [4.0 if role.gain > 1 else 0.5], {"sensitivity": "unsettled"}),
        (lambda role: [math.nan if role.place == 1 else 1.0], {"sensitivity": "unsettled"}),
    ],
)
def test_only_a_real_record_refutes_and_only_a_bound_supports(shift, expected):
    assert statuses(shift) == expected | {"preprocessing": "not-checked"}


def test_a_fault_that_does_not_repeat_beside_a_control_is_no_proof():
    assert statuses(lambda role: [4.0], repeats=False)["noise"] == "unsettled"
    assert statuses(lambda role: [1.0], weights=b"other")["other-updates"] == "fails"
    assert statuses(lambda role: [1.0], b"other", repeats=False)["other-updates"] == "unsettled"


def test_a_flat_clip_is_held_to_the_least_noise():
    """Every record has length 1, little of it where the noise is half the claim's."""

    def shift(role):
        share = 0.01 * (1 + role.place)
        return [(1 - share) / 2**2, share / 0.5**2]

    assert statuses(shift, deviations=(2.0, 0.5))["sensitivity"] == "unsettled"
    assert "sensitivity" not in statuses(lambda role: [0.6, 0.4], deviations=(2.0, 0.5))


def test_a_count_that_amplified_records_do_not_move_is_paid_for_too():
    def shift(role):
        return [1.0, 0.0] if role.gain >= 1 else [0.0, 0.25]

    assert statuses(shift, deviations=(1.0, 2.0))["sensitivity"] == "unsettled"


def test_reading_a_sum_before_its_last_noise_costs_what_it_would_alone():
    first, second = (forms.Draw(site, "", 0) for site in "ab")
    early = forms.Form({(first, 0, None): 3.0}, {("sum", 0, 0): 1.0})
    late = early.plus(forms.Form({(second, 0, None): 4.0}))
    squares = [(f.sums["sum", 0, 0] / f.deviation) ** 2 for f in (late, early.without(late))]
    assert sum(squares) == pytest.approx(1 / 3**2) and squares[0] == pytest.approx(1 / 5**2)
