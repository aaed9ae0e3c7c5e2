"""`dpaudit check` on unchanged Opacus scripts. tests/scripts/ holds them."""

import math
from pathlib import Path

import pytest
import torch
from helpers import ROOT, cli, cli_json
from routes import SCRIPTS, check_script

import dpaudit
from dpaudit.checks.scripts.log import TensorNoise
from dpaudit.checks.trainers.script.noise import NoiseMeter
from dpaudit.testing import assert_private

EXAMPLE = ROOT / "examples/opacus_script.py"


def check(switches, **options):
    """One epoch of 100 steps, unless the switches say otherwise."""
    return check_script("training", f"epochs=1 {switches}", **options)


def row(result, name):
    (found,) = [one for one in result.inspections if one.name.startswith(name)]
    return found


def test_the_example_runs_once_and_is_consistent_with_the_claim_of_its_engine():
    done = cli("check", EXAMPLE, "--out", "out", "--", "--epochs", 2, "--physical-batch", 40)
    result = dpaudit.report("out")
    assert done.returncode == 0 and done.stderr.count("Training accuracy") == 1
    expected = dpaudit.account(noise_multiplier=1.2, sample_rate=1 / 18, steps=36).epsilon_upper
    assert result.claim.epsilon == pytest.approx(expected)
    assert result.apparent_noise_multiplier == pytest.approx(1.2, rel=0.01)
    assert "cannot see" in result.warnings[0] and not result.findings
    assert "sensitivity, in clip norms" in Path("out/report.html").read_text()


@pytest.mark.parametrize(
    "switches",
    [
        "adam dropout evaluate epochs=2",
        "ghost sequences pieces",
        "per-layer pieces move",
        "ghost one-layer subclass",
        "ghost adaptive per-record-loss",
        "tokens truncate",
        "by-hand functorch",
        "shared-input",
        "wrapped pieces",
        "full-batch",
        "public",
        "records=100 batch=1",
        "noise=2",
    ],
)
def test_correct_scripts_are_consistent(switches):
    result = check(switches)
    assert result.verdict == "consistent", result.cause
    assert result.detectable_noise_ratio > 0.95 and not result.findings


@pytest.mark.parametrize("script", ["hugging_face", "lightning_module"])
def test_correct_scripts_under_other_libraries_are_consistent(script):
    result = check_script(script)
    assert result.verdict == "consistent", result.cause
    assert row(result, "sampling rate").observed == pytest.approx(0.01, rel=0.1)


def test_the_instruments_leave_no_trace_in_the_saved_weights():
    check("ghost")
    assert set(torch.load("weights.pt")) == {"0.mean", "1.weight", "1.bias", "4.weight", "4.bias"}


def test_a_violation_by_inspection_survives_a_joint_report():
    script = SCRIPTS / "training.py"
    bad = dpaudit.check(script, ["second-optimizer"], out="bad", progress=False)
    dpaudit.estimate([1.0, 2.0], [0.0, 1.5], epsilon=1, out="other")
    assert bad.verdict == "violated" and bad.p_value > bad.false_alarm
    assert dpaudit.report("bad", "other").verdict == "violated"


def test_a_start_method_and_loader_workers():
    status, result = cli_json(
        "check", SCRIPTS / "training.py", "--", "spawn", "workers", "epochs=1"
    )
    assert (status, result["verdict"]) == (0, "consistent")


@pytest.mark.parametrize(
    ("switches", "cause"),
    [
        ("noise=0.95 epochs=2", "too little noise"),
        ("per-layer noise=0.95", "too little noise"),
        ("quiet-bias", "noise in 1.bias"),
        ("tokens touched-rows", "get no noise either"),
        ("reseed", "same noise"),
        ("ghost clip-schedule epochs=2", "times as long as the clip norm"),
        ("ghost adaptive", "not done record by record"),
        ("ghost unwrapped-loss", "not done record by record"),
        ("ghost sequences wrong-norm", "norm is computed wrongly"),
        ("ghost sequences squared-norm", "norm is computed wrongly"),
        ("mixing", "a layer mixes"),
        ("buffer", "buffer 0.mean"),
        ("second-optimizer", "second optimizer"),
        ("unwrapped-optimizer", "unwrapped optimizer"),
        ("private-finish", "3 times from private batches"),
        ("backbone", "outside the module"),
        ("raw-gradient", "update by hand"),
        ("cached epochs=3", "same batch"),
        ("no-poisson", "shuffling bound"),
        ("fixed-size quiet", "fixed size of 30"),
        ("large-batches", "larger than accounted"),
        ("weighted", "sampled more often"),
        ("forget epochs=2", "accountant saw 100"),
        ("accountant=gdp", "underestimates"),
        ("target=1 epochs=4", "target_epsilon is 4"),
    ],
)
def test_faults_are_violated_and_named(switches, cause):
    result = check(switches)
    assert result.verdict == "violated" and cause in result.cause


@pytest.mark.parametrize(
    ("switches", "cause"),
    [
        ("old-loader multiplier=3", "shuffles"),
        ("copies", "more gradients than"),
        ("mixing-loss", "the loss mixes"),
        ("buffer-in-loop", "outside its forward pass"),
        ("records=100 batch=1 skip-empty", "empty batches"),
        ("temperature", "may come from private"),
        ("real-divisor", "real size"),
        ("oversample", "31 times"),
        ("lr=0", "its own instruments"),
    ],
)
def test_a_false_premise_with_no_proved_loss_is_inconclusive(switches, cause):
    result = check(switches)
    assert result.verdict == "inconclusive" and cause in result.cause


@pytest.mark.parametrize("share", [0.5, 0])
def test_too_little_noise_is_measured(share):
    result = check(f"noise={share}")
    assert result.verdict == "violated"
    assert result.apparent_noise_multiplier == pytest.approx(0.6 * share, abs=0.003)


def test_shuffling_is_refuted_and_given_the_epsilon_that_holds():
    holds = dpaudit.account(noise_multiplier=0.6, sample_rate=1, steps=2).epsilon_upper
    result = check("old-loader epochs=2")
    assert result.verdict == "violated" and result.epsilon_upper == pytest.approx(holds)
    assert row(result, "sampling rate").holds and result.epsilon_lower == 0
    assert check("old-loader quiet epochs=2", epsilon=math.ceil(holds)).verdict == "consistent"


def test_a_schedule_is_held_to_its_own_composition():
    result = check("noise-schedule clip-schedule accountant=prv epochs=2")
    assert result.verdict == "consistent"
    assert result.epsilon_upper == pytest.approx(row(result, "get_epsilon").claimed, abs=0.02)


def test_engines_compose_only_if_they_read_the_same_records():
    one, two = (
        dpaudit.account(noise_multiplier=0.6, sample_rate=0.01, steps=steps).epsilon_upper
        for steps in (100, 200)
    )
    result = check("rounds=2")
    assert result.verdict == "consistent" and result.epsilon_upper == pytest.approx(two)
    assert "composed epsilon" in result.findings[0] and row(result, "noise multiplier, engine 2")
    assert "compose" in check("rounds=2", epsilon=one).cause
    assert check("rounds=2 disjoint batch=15", epsilon=one).verdict == "consistent"


def test_the_users_claim_of_noise_replaces_the_engines():
    claim = {"sample_rate": 0.01, "steps": 100}
    assert "too little noise" in check("", noise_multiplier=0.7, **claim).cause
    assert check("", noise_multiplier=0.55, **claim).verdict == "consistent"


def test_stop_after_says_what_it_leaves_out():
    result = check("epochs=1000", stop_after=20)
    assert result.verdict == "consistent" and row(result, "steps").observed == 20
    assert "leaves out" in result.warnings[1] and "--stop-after 20" in result.command


def test_a_finding_fails_only_a_strict_check(monkeypatch):
    monkeypatch.setattr(
        "dpaudit.testing.check", lambda _, words, **options: check(*words, **options)
    )
    assert "fixes its seed" in assert_private("training.py", ["seed"]).findings[0]
    with pytest.raises(AssertionError, match=r"(?s)Inconclusive.*--strict"):
        assert_private("training.py", ["seed"], strict=True)


def test_several_processes_are_refused():
    with pytest.raises(dpaudit.AuditError, match="Only one process"):
        check("processes")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("print('hello')", "never called PrivacyEngine.make_private"),
        ("1 / 0", "ZeroDivisionError"),
        ("import torch; torch.distributed.init_process_group('gloo')", "Only one process"),
    ],
)
def test_a_script_without_a_verdict_says_why(source, message):
    Path("script.py").write_text(source)
    with pytest.raises(dpaudit.AuditError, match=message):
        check_script(Path("script").resolve())


def test_a_draw_that_is_exactly_zero_is_not_taken_for_missing_noise():
    meter = NoiseMeter([TensorNoise(name="table", share=1, is_embedding=True)])
    for zeros, is_varying in ((0, False), (2, False), (24, True)):
        noised = torch.randn(500, 24, generator=torch.Generator().manual_seed(zeros))
        noised[0, :zeros] = 0
        meter.add([torch.zeros(500, 24)], [noised], 1.0)
        assert meter.tensors[0].has_varying_silence == is_varying
