"""`dpaudit check` on functions. benchmarks/false_alarms.py measures the rate of false alarms."""

import functools
import json
from pathlib import Path

import pytest
import torch
import trainers
from helpers import cli
from routes import check_function

import dpaudit
from dpaudit import AuditError
from dpaudit.blackbox.crafted.probes import gradients
from dpaudit.blackbox.crafted.probes.base import ProbeCall, Setting
from dpaudit.blackbox.crafted.trainers import function
from dpaudit.testing import assert_private

CLAIM = {"records": 1000, "noise_multiplier": 1.0, "sample_rate": 0.1, "steps": 10}
FLAGS = ["--records", 1000, "--noise-multiplier", 1, "--sample-rate", 0.1, "--steps", 10]
# The faults that need more than a quarter of the default runs.
RUNS = {"running statistics": 32}


def check(train, **options):
    return check_function(train, **CLAIM | {"runs": 16} | options)


@pytest.mark.slow_except("[by hand]")
@pytest.mark.parametrize("name", trainers.CORRECT)
def test_correct_code_is_consistent(name):
    longer = {"steps": 50} if "adam" in name else {}  # Adam's first steps keep only the signs.
    result = check(functools.partial(trainers.CORRECT[name], **longer), paired=True, **longer)
    assert set(result.premises.values()) == {"holds"}
    assert result.verdict == "consistent" and not result.warnings
    assert "clipped" not in str(result.findings) and max(p.runs for p in result.probes) <= 16
    assert result.apparent_noise_multiplier == pytest.approx(1, rel=0.25)


@pytest.mark.parametrize("name", trainers.BROKEN)
def test_each_fault_is_violated_and_explained(name):
    train, probe, words = trainers.BROKEN[name]
    result = check(train, runs=RUNS.get(name, 16))
    assert result.verdict == "violated"
    assert f"probe {probe!r} failed" in result.cause and words in result.cause


def own_start(model, dataset, noise):
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    return trainers.by_hand(model, dataset, noise=noise, rate=0.01, steps=100)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("noise", "verdict"),
    [(0.6, "consistent"), (0.53, "inconclusive"), (0.45, "violated"), (0.0, "violated")],
)
def test_a_real_claim_whatever_the_start(noise, verdict):
    train = functools.partial(own_start, noise=noise)
    result = check(train, noise_multiplier=0.6, sample_rate=0.01, steps=100, runs=None)
    assert result.verdict == verdict and result.detectable_noise_ratio > 0.78
    assert result.apparent_noise_multiplier == pytest.approx(noise, abs=0.03)
    cause = {"violated": "probe 'gauge' failed", "inconclusive": "as masking does"}
    assert cause.get(verdict, "if the learning rate was constant") in " ".join(str(result).split())


def test_excess_noise_is_named():
    result = check(functools.partial(trainers.by_hand, noise=100.0), runs=4)
    assert result.verdict == "inconclusive" and "far more noise than claimed" in result.cause


def test_clipping_after_the_sum_needs_opposed_batch_mates():
    """It takes hundreds of runs, so the training here is short."""
    train = functools.partial(trainers.by_hand, fault="clip the sum", noise=2.0, rate=0.5, steps=4)
    result = check(train, records=100, noise_multiplier=2.0, sample_rate=0.5, steps=4, runs=100)
    assert result.verdict == "violated" and "probe 'opposed' failed" in result.cause
    assert result.probes[-1].runs < 2800  # It stopped once it was decided.


def test_a_seeded_generator_is_named_and_its_runs_count_once():
    result = check(functools.partial(trainers.by_hand, fault="seeded"))
    assert result.verdict == "inconclusive" and "same noise" in result.warnings[0]
    assert {probe.runs for probe in result.probes} == {1}


def test_shuffling_is_violated_and_stock_opacus_has_findings():
    result = check(functools.partial(trainers.with_opacus, fault="shuffling"), runs=8, paired=True)
    assert result.verdict == "violated" and "The code shuffles" in result.cause
    assert result.premises["sampling"] == "fails" and "Paired runs of the code" in str(result)
    assert [
        words for words in ("NaN", "BatchNorm1d", "divisor") if words not in str(result.findings)
    ] == []


@pytest.mark.slow
@pytest.mark.parametrize("fault", [None, "skip empty", "redraw empty"])
def test_empty_batches_must_get_their_noise(fault):
    train = functools.partial(
        trainers.by_hand, fault=fault, rate=0.04, steps=50, optimizer="momentum"
    )
    result = check(train, records=25, sample_rate=0.04, steps=50, runs=1, paired=True)
    assert ("empty batches" in (result.cause or "")) == (fault is not None)
    assert (result.premises["sampling"] == "holds") == (fault is None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("train", "options", "cause"),
    [
        (trainers.by_hand, {"noise": 0.99}, "a multiplier of 0.99"),
        (trainers.by_hand, {"fault": "balanced", "rate": 0.01}, "larger than accounted"),
        (trainers.with_wrong_ghost_norm, {"on_bias": True}, "norm is computed wrongly"),
        (trainers.with_wrong_ghost_norm, {"on_bias": False}, "norm is computed wrongly"),
    ],
)
def test_what_no_probe_can_see_is_violated_by_paired_runs(train, options, cause):
    claim = {"sample_rate": options.get("rate", 0.1)}
    result = check(functools.partial(train, **options), runs=2, paired=True, **claim)
    assert result.verdict == "violated" and cause in result.cause, result.cause


@pytest.mark.slow
def test_noise_that_paired_runs_cannot_follow_is_left_to_the_probes():
    result = check(functools.partial(trainers.by_hand, fault="own bytes"), paired=True)
    assert result.verdict == "consistent" and result.premises["sampling"] == "not-checked"
    assert "no Gaussian noise was seen" in result.warnings[-1]


def test_another_language_is_shown_the_adapter():
    Path("train.R").write_text("library(torch)")
    with pytest.raises(AuditError, match=r"(?s)no Python script.*--command 'PROGRAM"):
        dpaudit.check("train.R")


@pytest.mark.slow
def test_every_model_that_is_trained_counts():
    result = check(trainers.best_of_three, runs=1, paired=True)
    assert result.verdict == "violated" and result.premises["steps"] == "fails"


def test_a_probe_that_the_code_cannot_take_is_left_out_and_named():
    def train(model, dataset):
        assert dataset.tensors[1].eq(0).any(), "Cannot stratify."
        return trainers.by_hand(model, dataset)

    result = check(train, runs=8)
    assert result.verdict == "consistent" and "left out: blank" in result.warnings[0]


def test_a_loop_with_its_own_model_is_pointed_to_the_gauge():
    with pytest.raises(AuditError, match=r"(?s)shapes cannot be multiplied.*dpaudit\.plant"):
        check(lambda model, dataset: trainers.by_hand(torch.nn.Linear(5, 2), dataset))


@pytest.mark.slow
def test_a_claim_of_one_epsilon():
    claim = {"noise_multiplier": None, "sample_rate": None, "steps": None, "epsilon": 2.86}
    weak = check(trainers.by_hand, **claim)
    assert weak.verdict == "inconclusive" and "--sample-rate and --steps" in weak.cause
    assert check(trainers.by_hand, paired=True, runs=2, **claim).verdict == "consistent"
    assert check(trainers.by_hand, noise_multiplier=None, epsilon=2.86).verdict == "consistent"
    quarter = check(functools.partial(trainers.by_hand, noise=0.25), paired=True, **claim)
    assert quarter.verdict == "violated"
    assert quarter.apparent_noise_multiplier == pytest.approx(0.25, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "verdict"),
    [
        ({}, "consistent"),
        ({"noise": 1.0}, "violated"),
        ({"clipped": False}, "violated"),
        ({"shuffled": True}, "inconclusive"),
    ],
)
def test_zeroth_order_code(options, verdict):
    train = functools.partial(trainers.dpzero, **{"noise": 3.0} | options)
    result = check(train, mechanism="zeroth-order", noise_multiplier=3.0, runs=None, paired=True)
    assert result.verdict == verdict, result.cause


@pytest.mark.parametrize(
    "claim", [{}, {"noise_multiplier": None, "sample_rate": None, "steps": None, "epsilon": 1.0}]
)
def test_code_that_learns_nothing_is_inconclusive(claim):
    result = check(lambda model, dataset: model, **claim)
    assert result.verdict == "inconclusive" and "no power" in result.cause


@pytest.mark.parametrize(
    "probe",
    [gradients.NoiseProbe(), gradients.SpreadProbe(), gradients.Tensors(), gradients.Biases()],
    ids=lambda probe: probe.name,
)
def test_members_have_their_own_weights_and_other_records_no_gradient(probe):
    def inspect(model, dataset):
        for x, y in dataset:
            loss = torch.nn.functional.cross_entropy(model(x[None]), y[None])
            for parameter, gradient in zip(
                model.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True
            ):
                assert y == 0 or not gradient.any()
                parameter.data -= gradient.sign()
        return model

    found = function.server(inspect, 0)(ProbeCall(probe, 0, Setting(records=40)))
    assert (found["scores"] == found["member"] * (4 if probe.name == "spread" else 1)).all()


@pytest.mark.slow
def test_assert_private_passes_and_fails_inside_pytest():
    options = CLAIM | {"runs": 8, "workers": 1}
    assert assert_private(trainers.by_hand, **options).report is None
    with pytest.raises(AssertionError, match="Violated"):
        assert_private(functools.partial(trainers.by_hand, noise=0.0), **options | {"workers": 2})
    assert list(Path().iterdir()) == []


@pytest.mark.slow_except("KeyError")
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("raise KeyError('mine')", "line 3, in train\n    raise KeyError('mine')"),
        ("sys.exit(1)", "SystemExit: 1"),
        ("os._exit(1)", "ended its process"),
        ("time.sleep(60)", "timed out after 1 s"),
        ("pass", "returned NoneType"),
    ],
)
def test_failing_code_gives_status_2_and_no_verdict(body, message):
    Path("mine.py").write_text(f"import os, sys, time\ndef train(model, dataset):\n    {body}\n")
    done = cli("check", "mine.py:train", *FLAGS, "--timeout", 1, "--workers", 1, "--json")
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr


@pytest.mark.slow
def test_a_seed_set_on_import_is_found_and_prints_stay_out_of_json():
    Path("mine.py").write_text(
        "import os, numpy\n"
        "noise = numpy.random.default_rng(1)\n"
        "def train(parameters, records):\n"
        "    print('{'); os.write(1, b'[')\n"
        "    return {name: noise.normal(size=p.shape) for name, p in parameters.items()}\n"
    )
    done = cli("check", "mine.py:train", "--arrays", *FLAGS, "--workers", 1, "--json")
    assert "same noise" in json.loads(done.stdout)["warnings"][0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"records": None}, "--records"),
        ({"steps": None}, "^steps: "),
        ({"epsilon": 1}, "not both"),
        ({"runs": 0}, "^runs: "),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(AuditError, match=message):
        dpaudit.check(trainers.by_hand, **CLAIM | options)
