"""A user's epsilon, the replace-one epsilon and mu, against dp-accounting and closed forms."""

import dp_accounting
import pytest
from dp_accounting import pld
from scipy import stats

import dpaudit
from dpaudit.core.profiles import GaussianProfile

RUN = {"noise_multiplier": 1.0, "sample_rate": 0.01, "steps": 500}


def epsilon(step, delta=1e-5, **options):
    accountant = pld.PLDAccountant(value_discretization_interval=2e-3, **options)
    return accountant.compose(step, RUN["steps"]).get_epsilon(delta)


def test_a_user_has_the_epsilon_of_a_binomial_mixture():
    chances = stats.binom(3, 0.01).pmf(range(4))
    step = dp_accounting.dp_event.MixtureOfGaussiansDpEvent(1.0, range(4), chances)
    found = dpaudit.account(**RUN, records_per_unit=3)
    assert found.epsilon_upper == pytest.approx(epsilon(step), rel=0.01)
    assert found.unit == "user with up to 3 records" and found.unit in str(found)


def test_without_sampling_a_user_is_one_record_of_that_many_clip_norms():
    found = dpaudit.account(epsilon=2.0, sample_rate=1, steps=4, records_per_unit=5)
    one = dpaudit.account(epsilon=2.0, sample_rate=1, steps=4)
    assert found.noise_multiplier == pytest.approx(5 * one.noise_multiplier, rel=1e-3)
    assert (one.mu_upper, one.mu_error) == (2 / one.noise_multiplier, 0)


def test_the_other_forms_of_a_guarantee():
    found = dpaudit.account(**RUN)
    step = dp_accounting.PoissonSampledDpEvent(0.01, dp_accounting.GaussianDpEvent(1.0))
    replaced = epsilon(step, neighboring_relation=dp_accounting.NeighboringRelation.REPLACE_ONE)
    assert found.epsilon_replace_one == pytest.approx(replaced, rel=0.01)
    for delta in (1e-2, 1e-5, 1e-8):
        assert GaussianProfile(found.mu_upper).epsilon(delta) >= epsilon(step, delta)
    assert GaussianProfile(0.9 * found.mu_upper).epsilon(1e-9) < epsilon(step, 1e-9)
    # The gap is widest where the two error rates are equal, at half the gap in advantage.
    accountant = pld.PLDAccountant(value_discretization_interval=2e-3).compose(step, RUN["steps"])
    advantage = 2 * stats.norm.cdf(found.mu_upper / 2) - 1
    assert found.mu_error == pytest.approx((advantage - accountant.get_delta(0)) / 2, rel=0.05)


def test_records_per_unit_needs_the_parameters_of_dp_sgd():
    with pytest.raises(dpaudit.AuditError, match="records_per_unit"):
        dpaudit.account(**RUN, records_per_unit=0)
    with pytest.raises(dpaudit.AuditError, match="either a recipe, or"):
        dpaudit.account({"models": 10}, records_per_unit=2)
