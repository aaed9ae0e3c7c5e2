"""`dpaudit test-accountant`."""

import math
import shlex
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, cli_json

import dpaudit
from dpaudit import AuditError, accountants
from dpaudit.core.events import GaussianEvent
from dpaudit.core.profiles import GaussianProfile

FEW = {
    "noise_multiplier": [1.0],
    "sample_rate": [0.1, 1.0],
    "steps": [10],
    "workers": 1,
    "progress": False,
}


@pytest.mark.parametrize("name", ["dp-accounting:pld", "dp-accounting:rdp"])
def test_right_accountants_are_not_refuted(name):
    result = dpaudit.test_accountant(name, **FEW)
    assert result.verdict == "consistent" and not result.findings
    assert all(1 <= answer.looseness < 1.3 for answer in result.answers)


def test_opacus_gdp_is_refuted():
    assert dpaudit.test_accountant("opacus:gdp", **FEW).counterexample.epsilon_lower > 2.85


@pytest.mark.slow
def test_three_percent_too_low_is_refuted_at_both_deltas_and_replays():
    Path("low.py").write_text(
        "from dpaudit.accountant_tests.adapters import BUILT_IN\n"
        "def epsilon(noise_multiplier, sample_rate, steps, delta):\n"
        "    pld = BUILT_IN['dp-accounting:pld']\n"
        "    return 0.97 * pld(noise_multiplier, sample_rate, steps, delta)\n"
    )
    result = dpaudit.test_accountant("low.py:epsilon", out="a", **FEW)
    assert [answer.refuted for answer in result.answers] == [True] * 4
    status, again = cli_json(*shlex.split(result.counterexample.replay)[1:], "--workers", 1)
    assert (
        status == 1 and again["counterexample"]["delta_lower"] == result.counterexample.delta_lower
    )
    assert "Violated" in dpaudit.report("a").report.read_text()


def test_failures_are_findings_and_the_search_goes_on():
    def moody(noise_multiplier, sample_rate, steps, delta):
        if steps == 1:
            raise ValueError("no")
        if steps == 2:
            time.sleep(60)
        if steps == 3:
            np.ones(6 << 27)
        return {4: math.nan, 5: -1.0, 6: 9.0, 7: 8.0}[steps]

    axes = {
        "noise_multiplier": [300.0],
        "sample_rate": [1.0],
        "steps": list(range(1, 8)),
        "delta": [0.1],
    }
    result = dpaudit.test_accountant(moody, timeout=2, **FEW | axes)
    expected = [
        "ValueError: no",
        "timed out",
        "allocate",
        "not a number",
        "negative",
        "monotone in steps",
    ]
    assert all(words in finding for words, finding in zip(expected, result.findings, strict=True))
    assert result.verdict != "violated"


@pytest.mark.slow
def test_balls_in_bins_against_the_sampled_floor():
    options = {"threat_model": "transcript", "workers": 1, "progress": False}
    recipe, small = (
        ROOT / "attacks/balls-in-bins.toml",
        {"task.data": "quadratic", "sweep.delta": [1e-8]},
    )
    assert dpaudit.test_accountant("dpaudit", recipe, small, **options).verdict == "consistent"

    def sampled(event, delta):
        return 0.97 * accountants.allocation.monte_carlo.estimate(event, delta, seed=1)[0]

    assert dpaudit.test_accountant(sampled, recipe, small, **options).verdict == "violated"


@pytest.mark.slow
def test_a_hidden_state_accountant_is_tested_by_training():
    def every_step(event, delta):
        return accountants.account(event, delta).epsilons["composition"]

    def last_step_only(event, delta):
        return accountants.account(GaussianEvent(10.0, 1), delta).epsilon

    recipe, one = (
        ROOT / "attacks/zogd-hidden-state.toml",
        {"sweep.mechanism.steps": [40], "models": 4000},
    )
    options = {"threat_model": "final-model", "workers": 1, "progress": False}
    assert dpaudit.test_accountant("dpaudit", recipe, one, **options).verdict == "consistent"
    loose = dpaudit.test_accountant(every_step, recipe, one, **options)
    assert loose.verdict == "inconclusive" and "half" in loose.cause
    assert dpaudit.test_accountant(last_step_only, recipe, one, **options).verdict == "violated"
    with pytest.raises(AuditError, match="--threat-model"):
        dpaudit.test_accountant("dpaudit", recipe)
    with pytest.raises(AuditError, match="event, delta"):
        dpaudit.test_accountant("dp-accounting:pld", recipe, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "consistent"), (0.8, "violated")])
def test_a_hidden_state_accountant_has_all_it_needs_and_is_held_to_it(factor, verdict):
    def epsilon(event, delta):
        assert event.radius == 1 and event.full_batch
        c = 1 - event.learning_rate * (event.curvature.strong_convexity + event.weight_decay)
        mu = math.sqrt((1 + c) * (1 - c**event.steps) / (1 - c) / (1 + c**event.steps))
        return factor * GaussianProfile(mu / event.noise_multiplier).epsilon(delta)

    options = {"threat_model": "final-model", "workers": 1, "progress": False}
    recipe = ROOT / "attacks/gd-hidden-state.toml"
    result = dpaudit.test_accountant(epsilon, recipe, {"models": 2000}, **options)
    assert result.verdict == verdict and (result.counterexample is None) == (factor == 1)
    assert result.detectable_noise_ratio > 0.5 and result.models_needed < 2000
    assert ("cannot all be true" if factor < 1 else "models would give") in " ".join(
        str(result).split()
    )


def test_the_textbook_gaussian_formula_fails_at_low_noise():
    def textbook(noise_multiplier, sample_rate, steps, delta):
        return math.sqrt(2 * math.log(1.25 / delta)) / noise_multiplier

    result = dpaudit.test_accountant(
        textbook, sample_rate=[1], steps=[1], workers=1, progress=False
    )
    assert {a.setting["noise_multiplier"] for a in result.answers if a.refuted} == {0.3, 0.45}


def test_an_accountant_that_mostly_crashes_is_inconclusive():
    def fragile(noise_multiplier, sample_rate, steps, delta):
        assert delta == 1e-5
        return 100.0

    result = dpaudit.test_accountant(fragile, delta=[1e-5, 1e-6, 1e-7], **FEW)
    assert result.verdict == "inconclusive" and "only 2 of 6" in result.cause


NORMEC = ROOT / "attacks" / "normec.toml"


def test_an_accountant_that_halves_the_sensitivity_is_refuted():
    def epsilon(event, delta):
        mu = math.sqrt(event.steps / event.clients) / event.noise_multiplier
        return GaussianProfile(mu).epsilon(delta)

    options = {"threat_model": "transcript", "workers": 1, "progress": False}
    assert dpaudit.test_accountant(epsilon, NORMEC, **options).verdict == "violated"


def test_an_observer_of_every_step_gets_no_hidden_state_bound():
    options = {"threat_model": "transcript", "workers": 1, "progress": False}
    recipe = ROOT / "attacks/gd-hidden-state.toml"
    assert dpaudit.test_accountant("dpaudit", recipe, **options).verdict == "consistent"
