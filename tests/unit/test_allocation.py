"""Matrix mechanisms under balls-in-bins: their strategies and their accountants."""

import itertools
import math

import numpy as np
import pytest
from helpers import BALLS_IN_BINS, bins_mechanism, bins_settings
from scipy import special

import dpaudit
from dpaudit import AuditError
from dpaudit.accountants.allocation import conditional, orders
from dpaudit.core.mixtures import Mixture
from dpaudit.mechanisms import factorisations
from dpaudit.mechanisms.strategies import Buffered, inverse_series


@pytest.mark.parametrize(
    ("bins", "bands", "epochs"), list(itertools.product([1, 2, 3, 4, 6], [1, 2, 3], [1, 2]))
)
def test_the_renyi_program_equals_brute_force(bins, bands, epochs):
    gram = bins_mechanism("bsr", bands, bins, epochs, 1.5)[1].gram
    for order, ours in enumerate(orders.banded_divergences(gram, bands, 4), 2):
        throws = itertools.product(range(bins), repeat=order)
        logs = [sum(gram[pair] for pair in itertools.combinations(throw, 2)) for throw in throws]
        assert ours == pytest.approx(
            (special.logsumexp(logs) - order * math.log(bins)) / (order - 1)
        )


def test_renyi_reference_values():
    gram = bins_mechanism("identity", 1, 100, 1, 1.0)[1].gram
    assert orders.banded_divergences(gram, 1, 8)[-1] == pytest.approx(
        0.07651002280504267, abs=1e-10
    )
    gram = bins_mechanism("bisr", 4, 8, 2, 2.0)[1].gram
    found = [orders.truncated_divergences(gram, bands, 4)[-1] for bands in (1, 2, 3, 5)]
    assert found == pytest.approx(
        [0.7423064961, 0.6426817426, 0.5953613103, 0.5696504317], abs=1e-10
    )


@pytest.mark.parametrize(
    ("remove", "weights"),
    [(True, [0.04472497, 0.21246882, 0.74280621]), (False, [0.0460451, 0.22134829, 0.73260661])],
)
def test_a_conditional_step_pair(remove, weights):
    pair = list(
        conditional.step_pairs(bins_mechanism("bsr", 2, 3, 2, 2.0)[1].means / 2, 0.01, remove)
    )[3]
    np.testing.assert_allclose(
        [2 * pair.means, pair.weights], [[0, 0.4472136, 0.8944272], weights], atol=1e-6
    )


def test_a_mixtures_curve():
    pair = Mixture(np.array([0, 0.3, 1]), np.array([0.8, 0.15, 0.05]))
    assert np.interp(0.2, *pair.points(True)) == pytest.approx(0.00548315767646, rel=1e-3)
    assert np.interp(0.1, *pair.points(False)) == pytest.approx(0.00153930885675, rel=1e-3)


@pytest.mark.parametrize(
    ("values", "renyi", "composed", "unamplified", "best", "sampled", "final_model"),
    [
        (("identity", 1, 16, 4, 2.0), 1.3160186, 2.7373, 3.1386705, 1.3160186, 0.9365, 0.59201),
        (("identity", 1, 100, 1, 1.0), 0.7310602, 0.7244, 3.1386705, 0.5903925, 0.2969, 0.19753),
        (("bsr", 2, 16, 2, 2.0), 0.8619359, 2.3800, 2.0533346, 0.7710865, 0.6261, 0.54596),
        (("bisr", 4, 16, 2, 2.0), 1.5950281, 2.4245, 2.0680831, 1.5950281, 1.1001, 0.98056),
    ],
)
def test_reference_epsilons(values, renyi, composed, unamplified, best, sampled, final_model):
    result = dpaudit.account(BALLS_IN_BINS, bins_settings(*values), delta=1e-3)
    bounds = result.upper_bounds
    assert (bounds["renyi"], bounds["unamplified"]) == pytest.approx((renyi, unamplified), abs=1e-6)
    assert result.heuristic_intervals["monte_carlo"][0] < result.epsilon_upper < best + 1e-6
    assert bounds["conditional_composition"] == pytest.approx(composed, abs=0.01)
    assert result.heuristics["monte_carlo"] == pytest.approx(sampled, abs=0.015)
    assert result.heuristics["linear_final_model"] == pytest.approx(final_model, abs=1e-4)
    assert ("truncation" in str(result.warnings)) == (values[0] == "bisr")


def test_the_optimised_strategies():
    banded = factorisations.bandmf(4, 64, 16)
    np.testing.assert_allclose(
        banded.column[:4] / banded.norm, [0.70806077, 0.47455281, 0.39774488, 0.33948282], atol=1e-5
    )
    np.testing.assert_allclose(
        factorisations.bandinvmf(4, 64, 16).inverse, [1, -0.533574, -0.140983, -0.119567], atol=1e-3
    )
    given = Buffered.of(np.array([0.9, 0.5]), np.array([0.3, 0.2]), 5)
    np.testing.assert_allclose(given.column, [1, 0.5, 0.37, 0.293, 0.2437])
    column = factorisations.blt(2, 64, 16).column
    cost = factorisations.error(inverse_series(column, 64)) * factorisations.squared_sensitivity(
        column, 16
    )
    assert cost < 28.196  # That of BISR with twice the memory.


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (np.eye(4) - np.eye(4, k=-1), "negative"),
        (np.diag([1, 0, 1, 1]), "singular"),
        (np.eye(3), "4 x 4"),
        (np.ones((4, 4)), "triangular"),
    ],
)
def test_a_bad_matrix_is_refused(matrix, message):
    np.savetxt("own.csv", matrix, delimiter=",")
    with pytest.raises(AuditError, match=f"^mechanism.strategy: .*{message}"):
        bins_mechanism("own.csv", 1, 2, 2, 1.0)


def test_correlated_noise_needs_bins():
    with pytest.raises(AuditError, match=r"^mechanism\.strategy: .*balls-in-bins"):
        dpaudit.account({"mechanism": {"sampling": "poisson", "strategy": "bsr"}})
