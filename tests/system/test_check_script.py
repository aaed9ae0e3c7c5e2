"""`dpaudit check` on unchanged Opacus scripts."""

from pathlib import Path

import pytest
from helpers import ROOT, cli, cli_json

import dpaudit

EXAMPLE = ROOT / "canaries/opacus_script.py"


def variant(*replacements):
    """The example with some edits, on random data, which saves importing scikit-learn."""
    source = EXAMPLE.read_text()
    data = (
        "from sklearn.datasets import load_digits",
        "load_digits = lambda **_: (torch.rand(1000, 64).tolist(), [0, 1] * 500)",
    )
    for old, new in (data, *replacements):
        assert old in source
        source = source.replace(old, new)
    Path("script.py").write_text(source)
    return "script.py"


def test_the_example_is_consistent_with_the_claim_of_its_engine():
    status, result = cli_json(
        "check", EXAMPLE, "--runs", 6, "--", "--epochs", 2, "--physical-batch", 40
    )
    expected = dpaudit.account(noise_multiplier=1.2, sample_rate=1 / 18, steps=36).epsilon_upper
    assert result["claim"]["epsilon"] == pytest.approx(expected) and status in (0, 3)
    assert result["apparent_noise_multiplier"] == pytest.approx(1.2, rel=0.3)
    assert "cannot see" in result["warnings"][0] and not result["findings"]


def test_ghost_clipping_in_pieces_with_a_fixed_seed():
    script = variant(("    options = ", "    torch.manual_seed(0)\n    options = "))
    result = dpaudit.check(script, ["--mode", "ghost", "--physical-batch", "60"], progress=False)
    assert result.verdict == "consistent" and "fixes its seed" in result.findings[0]
    assert result.apparent_noise_multiplier == pytest.approx(1.2, rel=0.15)


@pytest.mark.parametrize(
    ("old", "new", "mode", "cause"),
    [
        ("optimizer.step()", "optimizer.original_optimizer.step()", "hooks", "unwrapped optimizer"),
        ("wrapped_loss[0] if", "nn.CrossEntropyLoss() if", "ghost", "loss"),
        ("    loss = ", "    optimizer.max_grad_norm /= 4\n    loss = ", "ghost", "too small"),
    ],
)
def test_faults_are_violated(old, new, mode, cause):
    result = dpaudit.check(variant((old, new)), ["--mode", mode], runs=4, progress=False)
    assert result.verdict == "violated" and cause in result.cause


@pytest.mark.parametrize(
    ("source", "message"),
    [("print('hello')", "never called PrivacyEngine.make_private"), ("1 / 0", "ZeroDivisionError")],
)
def test_a_script_without_a_verdict_says_why(source, message):
    Path("script.py").write_text(source)
    done = cli("check", "script.py", "--json")
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr
