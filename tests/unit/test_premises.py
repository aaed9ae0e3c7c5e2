"""The premises of a script's check, on ledgers that are written by hand."""

import math
from dataclasses import replace
from pathlib import Path

import pytest

from dpaudit.tracing import design, evidence
from dpaudit.tracing.ledger import Dependency, Ledger, NoisedStep, Output, RunSpec, SampledTable
from dpaudit.tracing.pairs import PairedRun, Runs
from dpaudit.tracing.watch import forms
from dpaudit.verdicts.claim import ClaimSettings

CLAIM = ClaimSettings.of(noise_multiplier=1.0, sample_rate=0.01, steps=14)


def ledger(squares=lambda index: [0.0], weights=b"w", deviations=(1.0,), seed=1):
    steps = [
        NoisedStep(("draw", i), "train.py:9", (("draw", i),), ("data",), 0.01, 30, entries=10)
        for i in range(14)
    ]
    steps = [replace(s, deviations=[*deviations], squares=squares(s.key[1])) for s in steps]
    rows = frozenset([Dependency("rows", "data")] * (weights != b"w"))
    saved = Output({"fc": weights}, sources={"fc": rows}, lines={"fc": ""}, is_noised=True)
    found = Ledger(
        steps,
        {"data": SampledTable(3000)},
        {"model.pt": saved},
        has_backward=True,
        is_amplified=True,
    )
    return replace(found, seeds={seed << 40})


def statuses(shift, weights=b"w", deviations=(1.0,), repeats=True):
    """`shift(role)` gives the squared shifts of a step from which a record is left out."""
    watch, reference = ledger(deviations=deviations), ledger(deviations=deviations, seed=2)
    plan = RunSpec(Path(), (), Path(), roles=design.roles(watch, 1e-5))

    def squares(index):
        role = plan.roles["draw", index]
        return [0.0] * len(deviations) if role.place is None else shift(role)

    others = ledger(lambda _: [9.0] * len(deviations), weights, deviations)
    runs = Runs(watch, private=frozenset(["data"]), other_data=PairedRun(reference, others, plan))
    runs.left_out = [PairedRun(reference, ledger(squares, deviations=deviations), plan)]
    found, _ = evidence.evidence(runs, CLAIM, lambda pair, repeat: repeats)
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
