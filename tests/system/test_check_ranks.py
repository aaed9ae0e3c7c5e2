"""`dpaudit check` on scripts that train in two processes."""

import os
import select

import pytest
from helpers import ROOT, cli_json
from routes import BY_HAND, check_script, forking_here

import dpaudit


def check(switches, **options):
    processes = None if "spawn" in switches else 2
    return check_script("ranks", switches, **BY_HAND | {"processes": processes} | options)


@pytest.mark.slow
def test_the_example_is_consistent_with_the_claim_of_its_engine():
    status, result = cli_json("check", ROOT / "examples/torchrun_script.py", "--processes", 2)
    expected = dpaudit.account(noise_multiplier=1.0, sample_rate=1 / 18, steps=36).epsilon_upper
    assert (status, result["verdict"]) == (0, "consistent") and "--processes 2" in result["command"]
    assert result["epsilon_upper"] == pytest.approx(expected)


@pytest.mark.slow_except("spawn marked")
@pytest.mark.parametrize(
    "switches",
    [
        "spawn marked",
        "one-rank one-draw",
        "after unsaved",
        "server sent-draw",
        "gather own-rows",
        "scatter",
        "local",
        "fsdp",
        "opacus ddp marked",
        "opacus fsdp",
    ],
)
def test_all_ranks_make_one_mechanism(switches):
    result = check(switches)
    assert result.verdict == "consistent", result.cause
    assert result.apparent_noise_multiplier == pytest.approx(0.8, rel=0.002)
    assert result.epsilon_upper == pytest.approx(dpaudit.account(**BY_HAND).epsilon_upper)


@pytest.mark.slow_except("local same-noise")
@pytest.mark.parametrize(
    ("switches", "verdict", "cause"),
    [
        ("all-data", "violated", "2 ranks each sample from the same records"),
        ("all-data one-draw", "violated", "a multiplier of 0.4"),
        ("spawn small-shares", "violated", "a multiplier of 0.5657"),
        ("apart", "violated", "must be the same on every rank"),
        ("local same-noise", "violated", "same noise to different sums"),
        ("shuffle", "violated", "shuffling bound"),
        ("unclipped", "violated", "not clipped"),
        ("marked leak", "violated", "do not hold them"),
        ("tied", "inconclusive", "have one seed"),
    ],
)
def test_faults_among_ranks(switches, verdict, cause):
    result = check(switches)
    assert result.verdict == verdict and cause in result.cause, result.cause


@pytest.mark.slow
def test_stop_after_ends_every_rank():
    result = check("spawn server", stop_after=8)
    assert result.verdict == "consistent" and "after 8 steps" in result.warnings[1]


@pytest.mark.slow_except("die")
@pytest.mark.parametrize(
    ("switch", "message"),
    [
        ("die", "rank 1 died"),
        ("raise", "(?s)Rank 1 of the script.*ZeroDivisionError"),
        ("leave", r"rank 0 waits in all_reduce at ranks.py:\d+, but rank 1 has ended"),
        ("hang", "rank 1 hangs"),
    ],
)
def test_a_rank_that_fails_is_named_and_no_process_is_left(switch, message):
    held, inherited = os.pipe()  # It is closed once every fork has ended.
    with pytest.raises(dpaudit.AuditError, match=message):
        check(switch, server=forking_here, timeout=4 if switch == "hang" else None)
    os.close(inherited)
    assert select.select([held], [], [], 5)[0]
    os.close(held)
