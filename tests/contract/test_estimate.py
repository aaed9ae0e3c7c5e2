"""`dpaudit.estimate`: the ways in which estimators have failed in public, and the invariants."""

import math

import numpy as np
import pytest
from helpers import bounds, gaussians

import dpaudit
from dpaudit import AuditError


@pytest.mark.parametrize("scores", [([1, 2], [0, 3]), ([0.5] * 100, [0.5] * 100)])
def test_scores_that_prove_nothing(scores):
    assert not bounds(*scores).any()


def test_no_errors_at_a_fixed_threshold():
    np.testing.assert_allclose(
        bounds(counts=(100, 0, 0, 100)), [3.281336, 3.281336, 3.592769, 21.120339], atol=1e-5
    )


def test_counts_get_a_verdict():
    claim = {"noise_multiplier": 1.0, "sample_rate": 1.0, "steps": 1}
    assert dpaudit.estimate(counts=(1729, 771, 771, 1729), **claim).verdict == "consistent"
    assert dpaudit.estimate(counts=(1900, 600, 600, 1900), **claim).verdict == "violated"
    assert dpaudit.estimate(counts=(7, 3, 3, 7), **claim).verdict == "inconclusive"


def test_the_wrong_direction_is_named():
    members, others = gaussians(0, 500)
    result = dpaudit.estimate(-members, -others, epsilon=1)
    assert "--direction lower" in result.warnings[0] and result.verdict == "inconclusive"
    np.testing.assert_array_equal(
        bounds(-members, -others, direction="lower"), bounds(members, others)
    )


def test_a_claim_above_the_ceiling_is_inconclusive():
    result = dpaudit.estimate(*gaussians(0, 250), epsilon=4.39)
    assert (
        result.verdict == "inconclusive"
        and result.epsilon_ceiling < 4.5
        and "even a perfect" in " ".join(str(result).split())
    )


@pytest.mark.parametrize("seed", range(6))
def test_invariants(seed):
    rng = np.random.default_rng(seed)
    members, others = (
        rng.normal(mu, 1, rng.integers(20, 400)).round(seed % 3) for mu in (rng.uniform(0.5, 3), 0)
    )
    plain = bounds(members, others)
    np.testing.assert_array_equal(bounds(rng.permutation(members), others[::-1]), plain)
    np.testing.assert_array_equal(bounds(np.exp(members) - 7, np.exp(others) - 7), plain)
    levels = [bounds(members, others, confidence=c) for c in (0.6, 0.9, 0.95, 0.999)]
    assert (np.diff(levels, axis=0) <= 0).all()


def test_infinite_scores_are_ranked_like_any_others():
    members, others = gaussians(0, 300)
    extremes = [
        np.where(np.abs(s) > 1.5, np.sign(s) * end, s)
        for end in (np.inf, 99)
        for s in (members, others)
    ]
    assert dpaudit.estimate(*extremes[:2], out="a").report.exists()
    np.testing.assert_array_equal(bounds(*extremes[:2]), bounds(*extremes[2:]))


def test_the_bayesian_bound_and_its_label():
    found = dpaudit.estimate(counts=(487, 0, 512, 1)).estimates["bayesian_epsilon"]
    assert (
        found.value == pytest.approx(0.1444, abs=0.003)
        and "no guaranteed coverage" in found.condition
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], [1]), "no scores"),
        (([1, math.nan], [1]), "index 1 is NaN"),
        (([[1, 2]], [1]), "shape"),
        ((["a"], [1]), "numbers"),
        ((range(10**9), [1]), "limit"),
    ],
)
def test_bad_arrays_are_named(arguments, message):
    with pytest.raises(AuditError, match=message):
        dpaudit.estimate(*arguments)


def test_bare_one_run_counts():
    counts = {"one_run": True, "guesses": 1510, "correct": 1439, "canaries": 100_000}
    result = dpaudit.estimate(**counts, epsilon=1, out="a")
    assert (
        result.epsilon_lower == pytest.approx(2.675851, abs=1e-5) and result.verdict == "violated"
    )
    assert dpaudit.report("a").to_json() == result.to_json() and result.kind == "estimate"
    assert "how strong this attack is" in result.warnings[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"guesses": 10, "one_run": False}, "^guesses: .*--one-run"),
        ({"guesses": 10, "correct": 5}, "^correct: .*--canaries"),
        ({"guesses": 10, "correct": 11, "canaries": 20}, "^guesses: "),
        ({"guesses": 10.5, "correct": 5, "canaries": 20}, "^guesses: .*whole"),
        ({"members": [1, 2], "non_members": [0, 3], "guesses": 6}, "^guesses: .*4 scores"),
        ({"members": [1, 2], "non_members": [0, 3], "correct": 1}, "^correct: .*place of scores"),
    ],
)
def test_bad_guesses_are_named(options, message):
    with pytest.raises(AuditError, match=message):
        dpaudit.estimate(**{"one_run": True} | options)


@pytest.mark.parametrize("delta", [0, 1e-5])
def test_laplace_scores_support_their_epsilon_and_half_the_noise_refutes_it(delta):
    def judged(shift):
        noise = np.random.default_rng(0).laplace(size=(2, 20_000))
        return dpaudit.estimate(noise[0] + shift, noise[1], delta, epsilon=1.0)

    correct = judged(1)
    assert correct.verdict == "consistent" and not correct.epsilon_gaussian_applies
    assert judged(2).verdict == judged(1 / correct.detectable_noise_ratio).verdict == "violated"
    assert judged(0.1).verdict == "inconclusive"
    counts = (500_000, 500_000, 183_940, 816_060)  # Those of Laplace noise, at its best threshold.
    assert dpaudit.estimate(counts=counts, delta=delta, epsilon=1.0).verdict == "consistent"


def test_gaussian_noise_is_never_pure():
    claim = {"noise_multiplier": 1.0, "sample_rate": 0.1, "steps": 10, "delta": 0}
    for function in (dpaudit.account, lambda **claim: dpaudit.estimate([1], [0], **claim)):
        with pytest.raises(dpaudit.AuditError, match="no finite epsilon at delta 0"):
            function(**claim)
