"""`dpaudit check` on whole scripts, correct and broken. tests/scripts/ holds them."""

import math
import os
from pathlib import Path

import pytest
from helpers import ROOT, cli
from routes import BY_HAND, CORRECT, check_script, forking_here

import dpaudit
from dpaudit.testing import assert_private


def opacus(switches, **options):
    """One epoch of 20 steps at noise 0.6, unless the switches say otherwise."""
    return check_script("training", f"epochs=1 records=600 {switches}", **options)


def by_hand(switches, **options):
    return check_script("by_hand", switches, **BY_HAND | options)


def records(switches, **options):
    return check_script("records", switches, **BY_HAND | options)


def row(result, name):
    (found,) = [one for one in result.inspections if one.name.startswith(name)]
    return found


def test_the_example_is_consistent_with_the_claim_of_its_engine():
    example = ROOT / "examples/opacus_script.py"
    done = cli("check", example, "--out", "out", "--", "--epochs", 1, "--physical-batch", 40)
    result = dpaudit.report("out")
    assert done.returncode == 0 and done.stderr.count("Training accuracy") == 1
    assert "about five times" in done.stderr and "Not checked: preprocessing" in done.stdout
    expected = dpaudit.account(noise_multiplier=1.2, sample_rate=1 / 18, steps=18).epsilon_upper
    assert (result.claim.epsilon, result.epsilon_upper) == pytest.approx((expected, expected))
    assert result.apparent_noise_multiplier == pytest.approx(1.2, rel=0.002)
    assert [*result.premises.values()].count("holds") == 6 and not result.findings
    assert "other-updates" in Path("out/report.html").read_text()


@pytest.mark.slow_except(
    "adam dropout",
    "ghost sequences",
    "masked clamped",
    "by_hand-secure",
    "by_hand-zeroth-order-",
    "marked pretrain",
    "discarded",
    "autocast",
    "records--",
)
@pytest.mark.parametrize(("script", "switches", "noise"), CORRECT)
def test_correct_scripts_are_consistent_at_their_noise(script, switches, noise):
    claim = BY_HAND if script in ("by_hand", "records") else {}
    claim = BY_HAND | {"steps": 20} if switches == "bare" else claim
    result = check_script(script, switches, **claim)
    assert result.verdict == "consistent", result.cause
    tolerance = 0.01 if "autocast" in switches else 0.002
    assert result.apparent_noise_multiplier == pytest.approx(noise, rel=tolerance)


@pytest.mark.slow_except(
    *("by_hand-share=0.99", "zeroth-order", "by_hand-shared", "batch-clip", "opacus-quiet-bias"),
    *("reseed", "unwrapped", "micro-means", "mixup", "class-weights", "opacus-copies"),
    *("wrong-norm", "rate=0.06", "no-poisson", "steps=15", "rounds=3", "warm-up", "target=0.6"),
    *("private-finish", "touched-rows", "second-optimizer", "opacus-buffer-other"),
    *("standardise", "oversample"),
)
@pytest.mark.parametrize(
    ("run", "switches", "premise", "cause"),
    [
        (by_hand, "share=0.99", "noise", "too little noise at by_hand.py:"),
        (by_hand, "zeroth-order share=0.97", "noise", "a multiplier of 0.776"),
        (by_hand, "shared", "noise", "same noise is added to two sums"),
        (by_hand, "quiet-bias", None, "noise"),
        (by_hand, "adaptive", None, "noise"),
        (by_hand, "marked accuracy most-accurate", None, "Decide on public data"),
        (by_hand, "real-size", "noise", "its real size"),
        (by_hand, "batch-clip", "noise", "scale of the noise"),
        (by_hand, "micro-means", "sensitivity", "means of microbatches"),
        (by_hand, "differences", "noise", "Steps share their noise"),
        (by_hand, "mixup", "sensitivity", "times the clip norm"),
        (by_hand, "by-user", "sensitivity", "times the clip norm"),
        (by_hand, "truncate=20", "sensitivity", "times the clip norm"),
        (by_hand, "sticky", "sampling", "same batch is used in 2 steps"),
        (by_hand, "rate=0.06", "sampling", "larger than accounted"),
        (by_hand, "everything marked", "sampling", "at the rate 1"),
        (by_hand, "steps=15", "steps", "15 noised steps"),
        (by_hand, "marked warm-up", "other-updates", "without noise at by_hand.py:"),
        (by_hand, "marked target=0.6 steps=40", "other-updates", "how many steps"),
        (by_hand, "marked standardise", "preprocessing", "600 of the 600 rows"),
        (by_hand, "marked min-max", "preprocessing", "from public data"),
        (by_hand, "marked rare oversample", "preprocessing", "no copies"),
        (by_hand, "marked counted-weights", "preprocessing", "do not hold them"),
        (by_hand, "marked winsorise", "preprocessing", "from public data"),
        (by_hand, "marked gaps constant sparse-columns", "preprocessing", "choice of columns"),
        (by_hand, "marked whole-columns", "preprocessing", "choice of columns"),
        (by_hand, "marked first-seen", "preprocessing", "600 of the 600 rows"),
        (by_hand, "marked if-small", "preprocessing", "600 of the 600 rows"),
        (by_hand, "padded unmasked", "sensitivity", "times the clip norm"),
        (by_hand, "large-unnoised", "other-updates", "without noise at by_hand.py:"),
        (by_hand, "marked skip-small", "other-updates", "how many steps"),
        (by_hand, "marked extra-state", "other-updates", "_extra_state in weights.pt"),
        (opacus, "with-gradients", "other-updates", "grad_sample in weights.pt"),
        (opacus, "per-layer noise=0.95", "noise", "too little noise"),
        (opacus, "quiet-bias", "noise", "unequal noise"),
        (opacus, "reseed", "noise", "same noise"),
        (opacus, "ghost adaptive per-record-loss", "noise", "scale of the noise"),
        (opacus, "unwrapped-optimizer", "noise", "No noise is added"),
        (opacus, "ghost clip-schedule epochs=2", "sensitivity", "1.67 times the clip norm"),
        (opacus, "ghost unwrapped-loss", "sensitivity", "clip"),
        (opacus, "ghost sequences wrong-norm", "sensitivity", "norm is computed wrongly"),
        (opacus, "ghost sequences squared-norm", "sensitivity", "norm is computed wrongly"),
        (opacus, "mixing", "sensitivity", "batch-mates"),
        (opacus, "class-weights", "sensitivity", "batch-mates"),
        (opacus, "copies", "noise", "a multiplier of 0.3"),
        (opacus, "raw-gradient", "sensitivity", "not clipped"),
        (opacus, "tokens touched-rows", "other-updates", "0.weight in weights.pt"),
        (opacus, "buffer", "other-updates", "0.mean in weights.pt"),
        (opacus, "buffer-in-loop", "other-updates", "0.mean in weights.pt"),
        (opacus, "second-optimizer", "other-updates", "4.weight, 4.bias"),
        (opacus, "private-finish", "other-updates", "without noise at training.py:"),
        (opacus, "backbone", "other-updates", "weights that learn without noise"),
        (opacus, "temperature", "sampling", "did not sample it"),
        (opacus, "cached epochs=3", "sampling", "same batch is used in 3 steps"),
        (opacus, "no-poisson records=3000", "sampling", "shuffling bound"),
        (opacus, "fixed-size", "sampling", "fixed size of 30"),
        (opacus, "large-batches", "sampling", "larger than accounted"),
        (opacus, "weighted", "sampling", "sampled more often"),
        (opacus, "forget epochs=2", "steps", "accountant saw 20"),
        (opacus, "accountant=gdp report", "steps", "underestimates"),
        (opacus, "target=1 epochs=3", "steps", "target_epsilon is 4"),
        (opacus, "rounds=3 report through-numpy=1", "steps", "covers 20 of the 60 steps"),
    ],
)
def test_faults_are_violated_and_named(run, switches, premise, cause):
    result = run(switches)
    if premise is None:  # Whether a real record shows it depends on the records that are tried.
        assert result.verdict != "consistent" and cause in result.cause
        return
    assert result.verdict == "violated" and cause in result.cause, result.cause
    assert result.premises[premise] == "fails"


@pytest.mark.slow_except("uniform", "by_hand-best-", "opacus-public", "oversample", "skip-empty")
@pytest.mark.parametrize(
    ("run", "switches", "cause"),
    [
        *((by_hand, form, "no fresh Gaussian") for form in ("broadcast", "integer", "overwritten")),
        (by_hand, "uniform", "no fresh Gaussian"),
        (by_hand, "nan", "NaN"),
        (by_hand, "bounded", "No bound was found"),
        (by_hand, "perturb-output", "Poisson sampling"),
        (by_hand, "marked target=0.001", "goes the other way"),
        (by_hand, "skip-nan", "goes the other way"),
        (by_hand, "marked target=0.001 plain-float", "goes the other way"),
        (by_hand, "marked noised-mean", "whose privacy is not measured"),
        (by_hand, "marked lone-class", "The shape of 2.weight depends"),
        (by_hand, "prior", "2.bias in weights.pt learns without noise"),
        (by_hand, "two-buffers", "a step that did not sample it"),
        (by_hand, "saved-seed in-text", "weights.pt holds the seed"),
        (by_hand, "best", "may be public"),
        (by_hand, "marked held-out best", "100 marked rows, from row 500 on"),
        (by_hand, "everything", "mark the private data"),
        (by_hand, "marked gaps", "a median that fills gaps"),
        (by_hand, "overflow-guard", "huge features"),
        (by_hand, "no-epsilon", "gradient is zero"),
        (by_hand, "small-bias", "No bound was found"),
        (by_hand, "marked accuracy good-enough", "goes the other way"),
        (by_hand, "marked dead-units", "goes the other way"),
        (by_hand, "skip-nan plain-float", "goes the other way"),
        (by_hand, "by-site steps=28", "can be in 28"),
        (by_hand, "zeroth-order seed-bank", "seed is small"),
        (records, "vocabulary", "The shape of 0.weight depends"),
        (records, "used-heads", "entries at records.py:"),
        (opacus, "rounds=2 report through-numpy=0.9", "may come from the earlier"),
        (opacus, "public", "may be public"),
        (opacus, "old-loader multiplier=3 records=3000", "shuffles"),
        (opacus, "records=20 batch=1 skip-empty", "empty batches"),
        (opacus, "oversample", "31 times"),
        (opacus, "lr=0", "did not move"),
    ],
)
def test_what_is_neither_proved_nor_explained_is_inconclusive(run, switches, cause):
    result = run(switches)
    assert result.verdict == "inconclusive" and cause in result.cause, result.cause


@pytest.mark.slow
def test_padding_to_the_longest_record_is_never_passed():
    """It is proved only if a record that is left out happens to be its batch's longest."""
    result = records("padding")
    assert result.verdict != "consistent" and result.premises["sensitivity"] != "holds"


@pytest.mark.slow_except("0.5")
@pytest.mark.parametrize("share", [0.5, 0])
def test_too_little_noise_is_measured(share):
    result = opacus(f"noise={share}")
    assert result.verdict == "violated"
    assert result.apparent_noise_multiplier == pytest.approx(0.6 * share, rel=0.002)


def test_with_no_claim_the_mechanism_and_its_epsilon_are_measured():
    result = check_script("by_hand", "share=1.25")
    expected = dpaudit.account(noise_multiplier=1.0, sample_rate=0.05, steps=14).epsilon_upper
    assert result.verdict is None and result.epsilon_upper == pytest.approx(expected, rel=1e-3)
    assert "14 noised steps, with a noise multiplier of 1 and" in " ".join(str(result).split())
    leaky = check_script("by_hand", "marked warm-up")
    assert leaky.epsilon_upper is None and "without noise" in leaky.findings[0]


@pytest.mark.slow
def test_only_what_is_less_private_than_claimed_counts():
    assert by_hand("rate=0.06 share=2").verdict == "consistent"
    assert by_hand("everything marked real-size", sample_rate=1.0).verdict == "consistent"
    claim = {"sample_rate": 0.05, "steps": 20}
    assert "too little noise" in opacus("", noise_multiplier=0.7, **claim).cause
    assert opacus("", noise_multiplier=0.55, **claim).verdict == "consistent"


@pytest.mark.slow
def test_a_sum_of_all_records_must_have_one_term_for_each():
    result = by_hand("everything marked large-groups", sample_rate=1.0)
    assert result.verdict == "inconclusive" and "depends on the other records" in result.cause


@pytest.mark.slow
def test_noise_on_the_inputs_refutes_dp_sgd_but_not_an_epsilon():
    assert by_hand("input-noise").verdict == "violated"
    assert check_script("by_hand", "input-noise", epsilon=3.0).verdict == "inconclusive"


@pytest.mark.slow
def test_shuffling_is_refuted_and_given_the_epsilon_that_holds():
    holds = dpaudit.account(noise_multiplier=0.6, sample_rate=1, steps=1).epsilon_upper
    result = opacus("old-loader records=3000")
    assert result.verdict == "violated" and result.epsilon_upper == pytest.approx(holds)
    assert row(result, "sampling rate").holds and result.epsilon_lower == 0
    assert opacus("old-loader", epsilon=math.ceil(holds)).verdict == "consistent"


@pytest.mark.slow
def test_a_schedule_is_held_to_its_own_composition():
    result = opacus("noise-schedule clip-schedule accountant=prv epochs=2 report")
    assert result.verdict == "consistent"
    assert result.epsilon_upper == pytest.approx(row(result, "get_epsilon").claimed, abs=0.02)


@pytest.mark.slow
def test_engines_compose_only_if_they_read_the_same_records():
    one, two = (
        dpaudit.account(noise_multiplier=0.6, sample_rate=0.05, steps=steps).epsilon_upper
        for steps in (20, 40)
    )
    result = opacus("rounds=2")
    assert result.verdict == "consistent" and result.epsilon_upper == pytest.approx(two)
    assert "composed epsilon" in result.findings[0]
    assert "compose" in opacus("rounds=2", epsilon=one).cause
    assert opacus("rounds=2 disjoint batch=15 report", epsilon=one).verdict == "consistent"


def test_stop_after_says_what_it_leaves_out():
    result = opacus("epochs=1000", stop_after=10, out="short")
    assert result.verdict == "consistent" and row(result, "steps").observed == 10
    assert "leaves out" in result.warnings[1] and "--stop-after 10" in result.command
    assert result.premises["steps"] == "not-checked" and "the first 10 steps" in str(result)
    statement = dpaudit.statement("short")
    assert statement.verdict == "inconclusive" and "only the first 10 steps" in statement.cause
    assert statement.epsilon is None and "privacy_loss" not in statement.to_opendp()
    assert "Epsilon as it ran" not in statement.to_markdown()


@pytest.mark.slow
def test_a_script_with_no_sign_of_noise_is_stopped(monkeypatch):
    monkeypatch.setattr("dpaudit.tracing.watch.models._PATIENCE", 20)
    result = by_hand("input-noise steps=100000", server=forking_here)
    assert result.verdict == "inconclusive" and "--stop-after" in result.cause


def test_a_fixed_seed_voids_the_claim_until_it_is_accepted():
    result = by_hand("seed")
    assert (result.verdict, result.premises["secret-noise"]) == ("inconclusive", "fails")
    result = by_hand("seed", accept="fixed-seed", strict=True)
    assert (result.verdict, result.accepted) == ("consistent", ["fixed-seed"])
    with pytest.raises(dpaudit.AuditError, match="Did you mean 'fixed-seed'"):
        by_hand("seed", accept="fixed_seed")


def test_a_required_premise_must_have_been_checked():
    assert "'preprocessing'" in by_hand("", require="noise,preprocessing").cause
    assert by_hand("marked", require=["preprocessing"]).verdict == "consistent"


@pytest.mark.slow
def test_a_finding_fails_only_a_strict_check(monkeypatch):
    monkeypatch.setattr("dpaudit.testing.check", lambda _, words, **how: by_hand(*words, **how))
    assert "what it prints" in assert_private("by_hand.py", ["logged"]).findings[0]
    with pytest.raises(AssertionError, match=r"(?s)Inconclusive.*--strict"):
        assert_private("by_hand.py", ["logged"], strict=True)


@pytest.mark.slow
def test_an_entry_beside_the_weights_is_a_finding():
    assert "positives in weights.pt" in by_hand("marked entry").findings[0]


@pytest.mark.slow
def test_a_baseline_is_judged_only_if_it_is_released():
    assert "--release" in by_hand("baseline").cause
    assert by_hand("baseline", release=["weights.pt"]).verdict == "consistent"
    assert by_hand("baseline", release=["baseline.pt"]).verdict == "violated"


@pytest.mark.slow
def test_a_violation_survives_a_joint_report():
    bad = by_hand("share=0.9", out="bad")
    dpaudit.estimate([1.0, 2.0], [0.0, 1.5], epsilon=1, out="other")
    assert bad.verdict == dpaudit.report("bad", "other").verdict == "violated"


@pytest.mark.slow
@pytest.mark.parametrize(("switches", "verdict"), [("", "consistent"), ("share=0.99", "violated")])
def test_a_script_on_a_device(switches, verdict, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    script, words = ROOT / "tests/scripts/by_hand.py", f"device marked momentum dropout {switches}"
    result = dpaudit.check(script, words.split(), **BY_HAND, progress=False)
    assert result.verdict == verdict, result.cause


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("print('hello')", "trained nothing"),
        ("1 / 0", "ZeroDivisionError"),
        ("import os; os._exit(0)", "ended its process"),
        ("import time; time.sleep(60)", "no progress for 2 s"),
        ("import torch; torch.multiprocessing.spawn(print, nprocs=2)", "__main__"),
        ("import torch; torch.distributed.init_process_group('gloo')", "give --processes N"),
        ("import tensorflow as tf; tf.GradientTape()", "(?s)TensorFlow cannot be.*--command"),
    ],
)
def test_a_script_without_a_verdict_says_why(source, message):
    Path("script.py").write_text(source)
    with pytest.raises(dpaudit.AuditError, match=message):
        check_script(Path("script").resolve(), timeout=2 if "sleep" in source else None)
