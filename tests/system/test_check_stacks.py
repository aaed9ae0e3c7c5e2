"""`dpaudit check` on scripts in NumPy, JAX and Keras, and on claims about users."""

import functools
from pathlib import Path

import dp_accounting
import forkserver
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT
from routes import BY_HAND, SCRIPTS, check_script

import dpaudit

EXAMPLES = "../../examples"


def opening(script, request, **environment):
    """A check that starts all its runs from one server, which imports the libraries once."""
    server = forkserver.Server(SCRIPTS / f"{script}.py", **environment)
    request.addfinalizer(server.close)
    return functools.partial(check_script, server=server.for_runs)


def in_jax(script, *switches, **options):
    return check_script(
        script, *switches, server=forkserver.shared(SCRIPTS / "in_jax.py").for_runs, **options
    )


def assert_verdict(result, verdict, cause=""):
    assert result.verdict == verdict and cause in (result.cause or ""), result.cause
    if verdict == "consistent":
        assert result.apparent_noise_multiplier == pytest.approx(0.8, rel=0.002)


def poisson_epsilon(noise, rate, steps):
    step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
    return dp_accounting.pld.PLDAccountant().compose(step, steps).get_epsilon(1e-5)


@pytest.mark.slow_except("coins gauss", "share=0.99")
@pytest.mark.parametrize(
    ("switches", "verdict", "cause"),
    [
        ("marked legacy pickle", "consistent", ""),
        ("coins gauss", "consistent", ""),
        ("choice around global", "consistent", ""),
        ("ahead skipping", "consistent", ""),
        ("zeroth-order marked", "consistent", ""),
        ("loop shares", "consistent", ""),
        ("share=0.99", "violated", "too little noise at arrays.py:"),
        ("unclipped", "violated", "times the clip norm"),
        ("reseed", "violated", "same noise"),
        ("real-size", "violated", "its real size"),
        ("shuffle", "violated", "shuffling bound"),
        ("marked warm-up", "violated", "without noise"),
        ("marked standardise", "violated", "from public data"),
        ("laplace", "inconclusive", "no fresh Gaussian"),
        ("warm-up", "inconclusive", "may be public"),
        ("correlated", "inconclusive", "can only be shown"),
    ],
)
def test_numpy(switches, verdict, cause):
    assert_verdict(check_script("arrays", switches, **BY_HAND), verdict, cause)


@pytest.mark.slow
def test_steps_are_told_apart_in_plain_python():
    Path("lists.py").write_text(
        "import math, random, numpy, dpaudit\n"
        "rows = dpaudit.private([math.sin(row) for row in range(60)])\n"
        "w = 0.0\n"
        "for _ in range(14):\n"
        "    batch = [x for x in rows if random.random() < 0.05]\n"
        "    total = sum(math.copysign(1, math.tanh(w * x) - x) for x in batch)\n"
        "    w = w - 0.01 * (total + random.gauss(0, 0.4))\n"
        "numpy.save('w.npy', numpy.array([w, w]))\n"
    )
    result = check_script(Path("lists").resolve(), **BY_HAND)
    assert result.verdict != "consistent" and result.apparent_noise_multiplier == pytest.approx(0.4)


@pytest.mark.slow
def test_a_seed_in_a_file_of_settings_is_found():
    assert_verdict(
        check_script("arrays", "legacy settings", **BY_HAND), "inconclusive", "run.json holds"
    )


@pytest.mark.slow
def test_the_numpy_example():
    claim = {"noise_multiplier": 0.8, "sample_rate": 0.01, "steps": 200}
    assert_verdict(check_script(f"{EXAMPLES}/numpy_script", **claim), "consistent")


@pytest.mark.slow
def test_a_measured_strategy_has_the_epsilon_of_its_closed_form():
    """A record may be in every step, and the run is then one Gaussian mechanism."""
    columns = (np.eye(14) + 0.5 * np.eye(14, k=-1)) / 1.25**0.5
    noise = 0.8 / np.linalg.norm(columns.sum(1))
    result = check_script("arrays", "correlated")
    expected = dp_accounting.get_epsilon_gaussian(noise, 1e-5)
    assert expected <= result.epsilon_upper <= 1.01 * expected


@pytest.mark.slow
def test_balls_in_bins_are_accounted_as_such():
    result = check_script("arrays", "bins")
    mechanism = {
        "sampling": "balls-in-bins",
        "noise_multiplier": 0.8,
        "epochs": 2,
        "batches_per_epoch": 7,
    }
    expected = dpaudit.account({"mechanism": mechanism}).epsilon_upper
    assert result.epsilon_upper == pytest.approx(expected, rel=0.01)


@pytest.mark.slow_except("one-key")
@pytest.mark.parametrize(
    ("switches", "verdict", "cause"),
    [
        ("library", "consistent", ""),
        ("optax", "consistent", ""),
        ("scan", "consistent", ""),
        ("pmap shares", "consistent", ""),
        ("shard dropout augment unsaved", "consistent", ""),
        ("saved-key", "inconclusive", "weights.pkl holds the seed"),
        ("one-key", "violated", "same noise is added to two sums"),
        ("share=0.95", "violated", "a multiplier of 0.76"),
        ("shuffle", "violated", "shuffling bound"),
        ("marked on-device warm-up", "violated", "without noise"),
    ],
)
def test_jax(switches, verdict, cause):
    assert_verdict(in_jax("in_jax", switches, **BY_HAND), verdict, cause)


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "verdict"), [(0.8, "consistent"), (0.64, "violated")])
def test_a_banded_strategy_at_its_own_epsilon(noise, verdict):
    own = poisson_epsilon(0.8, 0.2, 4)
    assert f"--epsilon {own + 0.005:.2f}" in (ROOT / "examples/jax_script.py").read_text()
    assert_verdict(in_jax(f"{EXAMPLES}/jax_script", f"--noise {noise}", epsilon=own), verdict)


@pytest.mark.slow
def test_keras_on_jax(request):
    script, claim = f"{EXAMPLES}/keras_script", BY_HAND | {"sample_rate": 0.02, "steps": 8}
    check = opening(script, request)
    assert_verdict(check(script, "--steps 8", **claim), "consistent")
    assert_verdict(check(script, "--steps 8 --noise 0.7", **claim), "violated", "too little noise")


@pytest.mark.slow
def test_keras_on_torch(request):
    check = opening("in_keras", request, KERAS_BACKEND="torch")
    assert_verdict(check("in_keras", **BY_HAND), "consistent")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("switches", "unit", "verdict", "cause"),
    [
        ("centred", "user", "consistent", ""),
        ("clients", "client", "consistent", ""),
        ("by-row", "user", "violated", "rows may be clipped one by one"),
        ("rows", "user", "violated", "--records-per-unit 5"),
    ],
)
def test_claims_about_users(switches, unit, verdict, cause):
    result = check_script("users", switches, **BY_HAND)
    assert_verdict(result, verdict, cause)
    assert result.unit == unit and f"one {unit}" in str(result)


@pytest.mark.slow
def test_rows_are_private_for_a_user_at_the_epsilon_of_all_their_rows():
    rows = np.random.default_rng(0).normal(size=(240, 6))
    users = [f"user {row % 80}" for row in range(240)]
    pd.DataFrame(rows).assign(user=users, label=(rows[:, 0] > 0) * 1).to_csv(
        "rows.csv", index=False
    )
    own = dpaudit.account(**BY_HAND, records_per_unit=3).epsilon_upper
    result = check_script("users", "file rows", data=Path("rows.csv"), unit="user", epsilon=own)
    assert_verdict(result, "consistent")
    assert result.epsilon_upper == pytest.approx(own, rel=1e-4)  # The noise is rounded down.
    with pytest.raises(dpaudit.AuditError, match=r"no column 'usr'\. Did you mean 'user'"):
        check_script("users", "file", data=Path("rows.csv"), unit="usr")


def test_flower(request):
    script, claim = f"{EXAMPLES}/flower_script", {"sample_rate": 1, "steps": 10}
    check = functools.partial(opening(script, request), script, noise_multiplier=4)
    assert check(**claim).verdict == "consistent"
    assert_verdict(check("--weighted", **claim), "violated", "number of examples")
