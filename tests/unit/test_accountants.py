import math

import dp_accounting
import numpy as np
import pytest
from scipy import stats

import dpaudit
from dpaudit import AuditError
from dpaudit.accountants import pld
from dpaudit.core import rounding
from dpaudit.core.curves import TradeoffCurve
from dpaudit.core.events import GaussianEvent
from dpaudit.core.profiles import GaussianProfile


def account(noise, rate, steps, delta=1e-5, **others):
    return dpaudit.account(
        noise_multiplier=noise, sample_rate=rate, steps=steps, delta=delta, **others
    )


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ((0.3, 1, 1), "19.1308"),
        ((0.5, 1, 1), "9.9973"),
        ((10, 0.01, 1, 0.01), "0.000000"),
        ((0.001, 1, 1), "504263.89"),
        ((1, 1, 10000), "5425.51"),
        ((0, 0.1, 10), "inf"),
        ((0, 1, 10), "inf"),
        ((1, 0.1, 10), "2.855"),
        ((0.5, 0.001, 10), "1.086"),
    ],
)
def test_settings_that_have_broken_other_accountants(setting, expected):
    places = len(expected.partition(".")[2])
    assert f"{account(*setting).epsilon_upper:.{places}f}" == expected


@pytest.mark.parametrize(("noise", "rate"), [(0.6, 0.05), (5.0, 1e-4), (0.05, 0.5), (1.0, 0.999)])
def test_a_sampled_step_is_dp_accountings_own(noise, rate):
    step = GaussianEvent(noise, 1, rate)
    spacing = pld._finest_spacing(step)
    theirs = dp_accounting.pld.privacy_loss_distribution.from_gaussian_mechanism(
        noise, value_discretization_interval=spacing, sampling_prob=rate
    )
    epsilons = np.arange(0, 5000) * spacing
    for ours, own in zip(pld._one_step(step, spacing), pld.directions(theirs), strict=True):
        deltas = [pld.LossDistribution(one).delta(epsilons) for one in (ours, own)]
        np.testing.assert_allclose(*deltas, rtol=1e-6, atol=1e-15)


def test_a_huge_loss_gets_a_coarser_grid():
    # The mean privacy loss, which epsilon must exceed, is above 20,000.
    assert 20_000 < account(0.3, 0.5, 10_000).epsilon_upper <= 23_596.3


def test_a_tiny_delta_falls_back_to_renyi():
    result = account(1, 0.01, 100, 1e-15)
    assert list(result.upper_bounds) == ["renyi"] and "pld" in result.refusals
    assert account(1, 0.01, 100, 1e-10).epsilon_upper < result.epsilon_upper <= 4.37


@pytest.mark.parametrize(
    ("setting", "key"),
    [
        ((math.nan, 0.1, 10), "noise_multiplier"),
        ((-1, 0.1, 10), "noise_multiplier"),
        ((1, 1.5, 10), "sample_rate"),
        ((1, 0.1, None), "steps"),
        ((1, 0.1, 10, 0.0), "delta"),
    ],
)
def test_bad_parameters_are_named(setting, key):
    with pytest.raises(AuditError, match=f"^{key}:"):
        account(*setting)


@pytest.mark.parametrize("adjacency", ["add-remove", "replace-one"])
def test_bounds_equal_dp_accountings_own(adjacency):
    relation = dp_accounting.NeighboringRelation
    relation = relation.REPLACE_ONE if adjacency == "replace-one" else relation.ADD_OR_REMOVE_ONE
    event = dp_accounting.PoissonSampledDpEvent(0.05, dp_accounting.GaussianDpEvent(1.3))
    ours = account(1.3, 0.05, 200, adjacency=adjacency).upper_bounds
    theirs = dp_accounting.pld.PLDAccountant(relation).compose(event, 200).get_epsilon(1e-5)
    assert theirs <= ours["pld"] <= theirs + 1e-6
    if adjacency == "add-remove":
        renyi = dp_accounting.rdp.RdpAccountant().compose(event, 200).get_epsilon(1e-5)
        assert ours["renyi"] == pytest.approx(renyi, abs=1e-6)


@pytest.mark.parametrize("noise", [0.2, 3.0, 400.0])
def test_no_accountant_falls_below_the_closed_form(noise):
    bounds = account(noise, 1, 30).upper_bounds
    assert bounds["gaussian"] <= bounds["pld"] <= bounds["renyi"]


def test_shuffling_gets_no_amplification():
    recipe = {
        "task.records": 1000,
        "mechanism": {"batch_size": 100, "steps": 35, "noise_multiplier": 2.0},
    }
    shuffled = dpaudit.account(recipe, {"mechanism.sampling": "shuffle"}).epsilon_upper
    assert shuffled == pytest.approx(4.377178095681223)  # Four epochs begun: mu = 1.
    assert dpaudit.account(recipe, {"mechanism.sampling": "poisson"}).epsilon_upper < shuffled / 2


def test_fixed_batches_account_for_the_audited_and_the_busiest_record():
    mechanism = {"batch_size": 100, "steps": 40, "noise_multiplier": 2.0}
    result = dpaudit.account({"task.records": 1000, "mechanism": mechanism, "adversary.period": 25})
    assert result.epsilon_upper == pytest.approx(1.99309140441512)
    assert result.epsilon_upper_most_used == pytest.approx(4.377178095681223)


@pytest.mark.parametrize("mu", [0.0, 0.1, 1.0, 4.0])
def test_the_gaussian_polygon_lies_just_above_the_curve(mu):
    fpr = stats.norm.cdf(np.linspace(-6, 6, 999))
    excess = TradeoffCurve.from_mu(mu)(fpr) - stats.norm.cdf(stats.norm.ppf(fpr) + mu)
    assert excess.min() > -1e-12 and excess.max() < 5e-4


def test_one_epsilon_gives_the_textbook_region():
    u, slope = np.linspace(0, 1, 101), math.exp(1.5)
    expected = np.minimum(np.minimum(slope * u + 0.1, 1 - (0.9 - u) / slope), 1)
    np.testing.assert_allclose(TradeoffCurve.from_epsilon(1.5, 0.1)(u), expected, atol=1e-12)


def test_conversions_and_displays_round_against_us():
    profile = GaussianProfile(1.0)
    assert profile.epsilon_from_below(1e-5) <= 4.377178095681223 <= profile.epsilon(1e-5)
    assert (rounding.down(1.2349), rounding.up(1.2341), rounding.up(4.0)) == (
        "1.234",
        "1.235",
        "4.000",
    )
