"""The black-box search, on correct and broken functions of data."""

import functools
import itertools
import runpy
import threading
import uuid
from base64 import b64encode

import numpy as np
import pytest
import releases
from helpers import ROOT
from releases import BROKEN, CORRECT, VALUES, checked, noise, total
from scipy import stats

from dpaudit.blackbox.searched.features import Features
from dpaudit.blackbox.searched.source import MODULES

STANDARD = runpy.run_path(str(ROOT / "examples/mechanisms.py"))
ONE = [(0.0, 1.0)]
LONG = (
    *("a record that changes its group", "bins that overlap", "one draw for two counts"),
    *("a fee on one kind of order", "rows that equal a record, withheld", "unused categories"),
    *("a histogram under replacement", "a record, now and then", "gaps filled by the median"),
)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in LONG)) for name in BROKEN]
)
def test_a_broken_function_is_violated_and_its_witness_shows_it(name, capsys):
    function, data, options = BROKEN[name]
    result = checked(function, data, **options)
    assert result.verdict == "violated" and result.epsilon_lower > 1
    exec(result.witness.code, {"function": function, "data": data})
    again = eval(capsys.readouterr().out)
    error = 5 * (0.5 / max(result.witness.runs, 1)) ** 0.5
    assert again == pytest.approx(result.witness.frequencies, abs=error)
    assert max(again) > 2 * min(again)


@pytest.mark.slow_except("a histogram")
@pytest.mark.parametrize("name", CORRECT)
def test_a_tight_correct_function_is_consistent(name):
    function, data, options = CORRECT[name]
    result = checked(function, data, **options)
    assert result.verdict == "consistent" and 0.7 < result.epsilon_lower <= 1


@pytest.mark.slow_except("sparse_vector_5")
@pytest.mark.parametrize(
    ("name", "pairs", "is_private"),
    [
        *((f"sparse_vector_{n}", "TEN", n < 3) for n in range(1, 7)),
        ("noisy_max", "FIVE", True),
        ("noisy_max_value", "FIVE", False),
        ("noisy_max_value_exponential", "FIVE", False),
        ("histogram", "ONE_BIN", True),
        ("histogram_inverted", "ONE_BIN", False),
    ],
)
def test_the_standard_mechanisms(name, pairs, is_private):
    runs = 40_000 if is_private else 1_500_000
    result = checked(STANDARD[name], None, STANDARD[pairs], levels={"epsilon": 0.7}, runs=runs)
    assert (result.verdict == "violated") != is_private


def test_the_laplace_mechanisms_bound_is_within_5_percent():
    result = checked(lambda count: count + noise(), None, ONE, runs=400_000)
    assert result.verdict == "consistent" and 0.95 < result.epsilon_lower <= 1


@pytest.mark.slow
def test_the_levels_hold_for_a_mechanism_that_just_meets_its_claim():
    """Eight features that leak nothing give the pilots much to fit by chance."""
    function, levels = (
        lambda x: np.append(noise(8), x + noise()),
        {"false_alarm": 0.2, "confidence": 0.8},
    )
    pairs = [(0.0, 1.0), (1.0, 0.0), (5.0, 6.0)]
    results = [checked(function, None, pairs, levels=levels, runs=1500, seed=s) for s in range(40)]
    most = stats.binom.ppf(0.99, 40, 0.2)
    assert sum(result.verdict == "violated" for result in results) <= most
    assert sum(result.epsilon_lower > 1 for result in results) <= most
    assert np.mean([result.epsilon_lower for result in results]) > 0.6


def test_one_seed_and_a_budget_of_runs_give_one_result():
    first, again, other = (checked(total, VALUES, runs=5000, seed=seed) for seed in (1, 1, 2))
    assert first.witness == again.witness != other.witness


@pytest.mark.parametrize(
    ("function", "options", "cause"),
    [
        (releases.mean, {}, "--adjacency replace-one"),
        (lambda x: len(x) + noise(scale=50), {}, "more noise than it needs"),
        (lambda x: None, {}, "No pair and event"),
        (lambda x: (total(x), threading.Lock()), {}, "did not read"),
        (
            lambda x: (total(x), b64encode(np.float64(noise())).decode()),
            {"runs": 4000},
            "encoded text",
        ),
        (lambda x: {"total": total(x), "seed": 7}, {}, "--accept fixed-seed"),
        (total, {"runs": 1000}, "did not allow every pair"),
    ],
)
def test_what_is_not_explained_is_inconclusive(function, options, cause):
    result = checked(function, VALUES, **{"runs": 20_000} | options)
    assert result.verdict == "inconclusive" and cause in result.cause


@pytest.mark.parametrize(
    ("written", "is_encoded"),
    [
        (lambda x: b64encode(np.float32(x)).decode(), True),
        (lambda x: f"result: {np.float64(x).tobytes().hex()}", True),
        (lambda x: {"data": np.float64(x).tobytes()}, True),
        (lambda x: f"An estimate of {x}, or {x:.3e} kilograms, at {int(1e12 * x)}", False),
        (lambda x: f"{x},{x * 1e-9}\n2024-01-01T10:00:{abs(x):.6f}".encode(), False),
        (lambda x: f"run {uuid.uuid5(uuid.NAMESPACE_OID, str(x))}", False),
        (lambda x: b64encode(b"the count is %d" % round(x)), False),
    ],
)
def test_text_that_hides_its_numbers_is_not_taken_for_read(written, is_encoded):
    found = Features.of([written(noise()) for _ in range(64)], dict(MODULES))
    assert found.unread == ["encoded text or bytes"] * is_encoded


def test_a_cache_of_answers_is_not_accused():
    answers = {}

    def cached(count):
        return answers.setdefault(count, count + noise())

    assert checked(cached, None, ONE, runs=4000).epsilon_lower <= 1


def test_noise_that_is_partly_drawn_only_once_bounds_nothing():
    once = []

    def shifted(count):
        once[:] = once or [noise(scale=5)]
        return count + once[0] + noise(scale=0.5)

    result = checked(shifted, None, ONE, runs=20_000)
    assert result.verdict == "inconclusive" and "not independent" in result.no_bound


def test_a_budget_that_runs_out_is_not_accused():
    calls = itertools.count()

    def limited(count):
        return None if next(calls) > 1500 else count + noise()

    assert checked(limited, None, ONE, runs=20_000).verdict != "violated"


def test_without_a_claim_the_budget_goes_to_the_bound():
    function = functools.partial(STANDARD["laplace"], epsilon=2.0)
    result = checked(function, None, ONE, levels={"epsilon": None})
    assert result.verdict is None and 1.85 < result.epsilon_lower <= 2
