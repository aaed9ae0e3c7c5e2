"""The certified Monte Carlo bound and b-min-sep, against exact curves and jax-privacy."""

import itertools
import math

import numpy as np
import pytest
import torch
from helpers import BALLS_IN_BINS, bins_mechanism, bins_settings, block, experiment_for, flat, rng
from jax_privacy import batch_selection
from jax_privacy.experimental.monte_carlo import sample_generation
from scipy import special, stats

import dpaudit
from dpaudit import AuditError
from dpaudit.accountants import certified, poisson_lower
from dpaudit.accountants.allocation import monte_carlo
from dpaudit.accountants.certified import limits, pairs
from dpaudit.core.events import GaussianEvent
from dpaudit.core.profiles import GaussianProfile
from dpaudit.core.training import Copies

ASKED = {"upper_bounds.certified_monte_carlo": True}


def min_sep(**mechanism):
    usual = {"sampling": "b-min-sep", "sample_rate": 0.1, "steps": 20, "noise_multiplier": 1.5}
    return {"task.data": "flat", "delta": 1e-3, "mechanism": usual | mechanism}


def min_sep_event(**mechanism):
    experiment = experiment_for(min_sep(**mechanism))
    return experiment.recipe.mechanism, experiment.recipe.mechanism.event(experiment).releases


def sampled_by_jax(strategy, mechanism, count):
    """Its losses in each direction."""
    column = np.trim_zeros(mechanism.matrix.times(np.eye(mechanism.steps))[:, 0], "b")
    return [
        sample_generation.get_privacy_loss_sample(
            strategy, mechanism.noise_multiplier, column, 0, is_remove, count
        )[0]
        for is_remove in (True, False)
    ]


def assert_just_above(certificate, delta, losses):
    epsilons = certificate.epsilon(delta) * np.array([0, 0.25, 0.5, 0.8])
    for ours, theirs in zip(certificate.by_direction(epsilons), losses, strict=True):
        terms = -np.expm1(np.minimum(epsilons - theirs[:, None], 0))
        assert (ours >= terms.mean(0) - 4 * stats.sem(terms)).all()
    draws = [monte_carlo.Draws(one, np.ones(len(one))) for one in losses]
    low, high = (max(one.epsilon(delta, errors) for one in draws) for errors in (-3, 3))
    assert low < certificate.epsilon(delta) < 1.1 * high


@pytest.mark.slow
def test_bins_agree_with_jax_privacy():
    mechanism, event = bins_mechanism("bsr", 3, 8, 2, 1.5)
    strategy = batch_selection.BallsInBinsSampling(cycle_length=8, iterations=16)
    assert_just_above(
        certified.account(event, 0.01), 0.01, sampled_by_jax(strategy, mechanism, 8000)
    )


@pytest.mark.slow
def test_min_sep_agrees_with_jax_privacy():
    """With two bands: from three on, its release 2.0.0 has the last columns' norms reversed."""
    mechanism, event = min_sep_event(strategy="bsr", bands=2, min_sep=4)
    strategy = batch_selection.BMinSepSampling(event.chance, 20, 4)
    assert_just_above(
        certified.account(event, 1e-3), 1e-3, sampled_by_jax(strategy, mechanism, 200_000)
    )


@pytest.mark.parametrize(("gap", "rate", "steps"), [(3, 0.2, 7), (4, 0.25, 7), (5, 0.1, 3)])
def test_the_min_sep_ratio_is_the_sum_over_every_set_of_steps(gap, rate, steps):
    own = np.triu(np.tril(rng(0).uniform(0.2, 1, (steps, steps))), -2)
    np.save("own.npy", own)
    settings = {"min_sep": gap, "sample_rate": rate, "steps": steps, "noise_multiplier": 0.7}
    _, event = min_sep_event(strategy="own.npy", **settings)
    outputs, total, chance = rng(1).normal(size=(steps, 5)), 0.0, rate / (1 - (gap - 1) * rate)
    for first, coins in itertools.product(range(gap), itertools.product((0, 1), repeat=steps)):
        free, joined = first, np.zeros(steps)
        for step in range(steps):
            if coins[step] and step >= free:
                joined[step], free = 1, step + gap
        mean = own @ joined / np.linalg.norm(own[:, 0]) / 0.7
        weight = (rate if first else 1 - (gap - 1) * rate) * chance ** sum(coins)
        total += weight * (1 - chance) ** coins.count(0) * np.exp(mean @ outputs - mean @ mean / 2)
    np.testing.assert_allclose(pairs.MinSep(event).losses(outputs), np.log(total))


def test_a_separation_of_one_is_poisson_sampling():
    found = dpaudit.account(min_sep(steps=30, noise_multiplier=0.8))
    tails = poisson_lower.tails((GaussianEvent(0.8, 30, 0.1),), 1e-3)
    truth = max(one.epsilon(1e-3) for one in tails)
    assert truth <= found.epsilon_upper == found.upper_bounds[certified.NAME] < 1.07 * truth


@pytest.mark.parametrize("delta", [1e-3, 1e-12])
def test_one_bin_is_just_above_the_gaussian_mechanism_at_every_epsilon(delta):
    certificate = certified.account(bins_mechanism("identity", 1, 1, 4, 2.0)[1], delta)
    epsilons, exact = np.linspace(0, 9, 200), GaussianProfile(1.0)
    assert (certificate.by_direction(epsilons) >= exact.delta(epsilons)).all()
    assert certificate.epsilon(delta) < 1.1 * exact.epsilon(delta)


def test_tilted_terms_stay_under_their_bound_and_have_the_right_mean():
    event = bins_mechanism("bisr", 3, 12, 2, 2.0)[1]
    pair, epsilon = pairs.Bins(event, 2.0), 1.2
    losses, weights = pair.tilted(rng(0), 100_000)
    terms = monte_carlo.Draws(losses, weights).terms(epsilon)
    assert (
        terms.max() <= math.exp(pairs.log_largest_term(pair.power, pair.log_bound, epsilon)) < 0.1
    )
    other = monte_carlo.ImportanceSampler.for_tail(event, 1e-4, True).draw(rng(1), 100_000)
    assert terms.mean() == pytest.approx(other.terms(epsilon).mean(), rel=0.05)


def test_each_limit_fails_no_more_often_than_it_may():
    pair, exact = pairs.Bins(bins_mechanism("identity", 1, 1, 1, 1.0)[1], 0.0), GaussianProfile(1)
    epsilons, failures, generator = np.linspace(0, 6, 61), np.zeros(2), rng(0)
    for _ in range(100):
        remove = limits.Remove.of(pair, limits.tally(*pair.tilted(generator, 2000)), 2000, 0.2)
        found = remove, limits.Add.of(pair.absent(generator, 2000), 0.2)
        failures += [(one.delta(epsilons) < exact.delta(epsilons)).any() for one in found]
    assert failures.max() <= 20


def test_it_runs_only_when_asked_and_then_closes_the_gap():
    values = bins_settings("bsr", 4, 32, 1, 2.0)
    plain, asked = (dpaudit.account(BALLS_IN_BINS, values | more) for more in ({}, ASKED))
    assert certified.NAME not in plain.upper_bounds and certified.NAME in " ".join(plain.warnings)
    low, high = asked.heuristic_intervals["monte_carlo"]
    assert low < asked.epsilon_upper == asked.upper_bounds[certified.NAME] < 1.1 * high
    assert "balls-in-bins" in dpaudit.account(None, ASKED).refusals[certified.NAME]


def test_a_calibration_keeps_within_its_tries(monkeypatch):
    noises, real = set(), certified.account
    spy = lambda event, *rest: noises.add(event.noise_multiplier) or real(event, *rest)  # noqa: E731
    monkeypatch.setattr(certified, "account", spy)
    recipe = min_sep(strategy="bandmf", epsilon=2.0)
    del recipe["mechanism"]["noise_multiplier"]
    assert 1.9 < dpaudit.account(recipe).epsilon_upper <= 2 and len(noises) <= certified.TRIES


def test_a_delta_out_of_reach_is_refused_at_once_with_the_effort_that_it_needs():
    found = dpaudit.account(min_sep() | {"delta": 1e-10})
    assert "would allow" in found.refusals[certified.NAME]
    assert found.epsilon_upper == found.upper_bounds["unamplified"]


@pytest.mark.parametrize("shared", [flat(4000, 1), Copies(flat(1, 1), 4000)], ids=["own", "copies"])
def test_min_sep_batches_are_apart_and_steady_from_the_first_step(shared):
    mechanism, _ = min_sep_event(min_sep=5, sample_rate=0.15)
    batches = list(
        itertools.islice(mechanism.batches(block(torch.zeros(1), shared, 1, runs=4000)), 30)
    )
    joined = np.array([batch.joined[:, 0] for batch in batches])
    sizes = np.array([len(b.rows) if b.weights is None else b.weights[0, 0] for b in batches])
    assert np.abs(np.array([joined.sum(1), sizes]) - 600).max() < 4 * math.sqrt(600)
    for start in range(26):
        assert joined[start : start + 5].sum(0).max() == 1
        rows = np.concatenate([batch.rows for batch in batches[start : start + 5]])
        assert isinstance(shared, Copies) or len(set(rows)) == len(rows)
    assert (joined[5:] & joined[:-5]).sum() / joined[:-5].sum() == pytest.approx(0.375, abs=0.02)


def test_trained_min_sep_transcripts_have_the_pairs_losses(audit):
    recipe = min_sep(strategy="bsr", bands=3) | {"models": 4000, "adversary.name": "transcript"}
    result, pair = audit(recipe=recipe), pairs.MinSep(min_sep_event(strategy="bsr", bands=3)[1])
    drawn = pair.tilted(rng(0), 20_000)[0], pair.absent(rng(1), 20_000)
    for world, expected in zip((result.member, ~result.member), drawn, strict=True):
        assert stats.ks_2samp(result.scores[world], expected).pvalue > 1e-3
    assert result.verdict != "violated" and special.expit(drawn[0]).mean() > 0.52
    short = {"mechanism.noise_multiplier": 0.6, "claim.noise_multiplier": 1.5}
    assert audit(short, recipe).verdict == "violated"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strategy": "bisr"}, "at most min_sep = 4 bands"),
        ({"strategy": "bsr", "bands": 4, "min_sep": 3}, "at most min_sep = 3 bands"),
        ({"min_sep": 11}, "cannot be in 0.1 of them"),
        ({"batches_per_epoch": 10}, "either this or sample_rate"),
        ({"sampling": "poisson", "min_sep": 2}, 'needs sampling = "b-min-sep"'),
        ({"adjacency": "replace-one"}, "add-remove only"),
    ],
)
def test_what_min_sep_does_not_cover_is_refused(settings, message):
    with pytest.raises(AuditError, match=message):
        dpaudit.account(min_sep(**settings))
