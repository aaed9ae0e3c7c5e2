"""Matrix mechanisms under balls-in-bins: their noise, their accountants and their audits."""

import itertools
import math

import numpy as np
import pytest
import torch
from helpers import ROOT, block, final, flat
from scipy import linalg, special, stats

import dpaudit
from dpaudit import AuditError
from dpaudit.accountants import allocation
from dpaudit.accountants.allocation import conditional, monte_carlo, orders
from dpaudit.canaries.gradient import LinearLosses
from dpaudit.core.mixtures import Mixture
from dpaudit.estimators.auc import separation
from dpaudit.mechanisms import factorisations
from dpaudit.mechanisms.strategies import Buffered, inverse_series
from dpaudit.recipes import loading
from dpaudit.recipes.experiment import Experiment
from dpaudit.tasks.settings import Supplied

RECIPE = ROOT / "attacks/balls-in-bins.toml"


def settings(strategy, bands, bins, epochs, noise, **others):
    values = {"strategy": strategy, "bands": bands, "batches_per_epoch": bins, "epochs": epochs}
    return {"mechanism": values | {"noise_multiplier": noise} | others, "task.data": "quadratic"}


def made(*values, **others):
    experiment = Experiment.of(
        loading.load(RECIPE, settings(*values, **others)).recipes[0], Supplied()
    )
    return experiment.recipe.mechanism, experiment.recipe.mechanism.event(experiment)


@pytest.mark.parametrize(
    ("bins", "bands", "epochs"), list(itertools.product([1, 2, 3, 4, 6], [1, 2, 3], [1, 2]))
)
def test_the_renyi_program_equals_brute_force(bins, bands, epochs):
    gram = made("bsr", bands, bins, epochs, 1.5)[1].gram
    for order, ours in enumerate(orders.banded_divergences(gram, bands, 4), 2):
        throws = itertools.product(range(bins), repeat=order)
        logs = [sum(gram[pair] for pair in itertools.combinations(throw, 2)) for throw in throws]
        assert ours == pytest.approx(
            (special.logsumexp(logs) - order * math.log(bins)) / (order - 1)
        )


def test_renyi_reference_values():
    gram = made("identity", 1, 100, 1, 1.0)[1].gram
    assert orders.banded_divergences(gram, 1, 8)[-1] == pytest.approx(
        0.07651002280504267, abs=1e-10
    )
    gram = made("bisr", 4, 8, 2, 2.0)[1].gram
    found = [orders.truncated_divergences(gram, bands, 4)[-1] for bands in (1, 2, 3, 5)]
    assert found == pytest.approx(
        [0.7423064961, 0.6426817426, 0.5953613103, 0.5696504317], abs=1e-10
    )


@pytest.mark.parametrize(
    ("remove", "weights"),
    [(True, [0.04472497, 0.21246882, 0.74280621]), (False, [0.0460451, 0.22134829, 0.73260661])],
)
def test_a_conditional_step_pair(remove, weights):
    pair = list(conditional.step_pairs(made("bsr", 2, 3, 2, 2.0)[1].means / 2, 0.01, remove))[3]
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
    result = dpaudit.account(RECIPE, settings(*values), delta=1e-3)
    bounds = result.upper_bounds
    assert (bounds["renyi"], bounds["unamplified"], result.epsilon_upper) == pytest.approx(
        (renyi, unamplified, best), abs=1e-6
    )
    assert bounds["conditional_composition"] == pytest.approx(composed, abs=0.01)
    assert result.heuristics["monte_carlo"] == pytest.approx(sampled, abs=0.015)
    assert result.heuristics["linear_final_model"] == pytest.approx(final_model, abs=1e-4)
    assert ("truncation" in str(result.warnings)) == (values[0] == "bisr")


@pytest.mark.parametrize("seed", range(12))
def test_no_bound_falls_below_the_monte_carlo_interval(seed):
    rng = np.random.default_rng(seed)
    bins, delta = int(rng.integers(3, 14)), 10 ** rng.uniform(-7, -2)
    strategy = list(factorisations.STRATEGIES)[seed % 6]
    event = made(strategy, rng.integers(1, 4), bins, rng.integers(1, 4), rng.uniform(0.6, 4))[1]
    best = allocation.best_per_direction(event, delta)
    for remove, profiles in ((True, best.remove), (False, best.add)):
        draws = monte_carlo.Sampler.for_tail(event, delta, remove).draw(rng, 40_000)
        assert min(profile.epsilon(delta) for profile in profiles) >= draws.epsilon(delta, -3.3) > 0


def test_calibration_uses_these_accountants():
    assert (
        0.999
        < dpaudit.account(
            RECIPE, {"mechanism.epsilon": 1.0, "mechanism.batches_per_epoch": 4}
        ).epsilon_upper
        <= 1
    )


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


@pytest.mark.parametrize("strategy", [*factorisations.STRATEGIES, "own.npy"])
def test_the_noise_has_the_strategys_covariance(strategy):
    np.save(
        "own.npy",
        np.triu(np.tril(np.random.default_rng(0).uniform(0.2, 0.6, (8, 8))), -2) + np.eye(8),
    )
    mechanism, _ = made(strategy, 3, 4, 2, 2.0, learning_rate=1.0)
    runs = block(torch.zeros(100), flat(4, 100), 8, runs=600, threat_model="transcript")
    noise = torch.stack(next(mechanism.train(runs)).transcript).flatten(1).numpy()
    matrix = mechanism.matrix.times(np.eye(8))
    assert matrix.min() >= 0 and np.linalg.norm(matrix[:, 0]) == pytest.approx(1)
    np.testing.assert_allclose(np.cov(matrix @ noise), np.eye(8), atol=0.025)
    if strategy != "own.npy":
        np.testing.assert_allclose(matrix, linalg.toeplitz(matrix[:, 0], np.zeros(8)), atol=1e-12)


def test_the_final_models_law_follows_the_optimiser():
    mechanism, _ = made(
        "bisr", 3, 4, 2, 1.0, momentum=0.8, weight_decay=0.1, schedule="cosine", learning_rate=1.0
    )
    pushed = {"canary": LinearLosses(-torch.ones(1, 1)), "weights": np.ones((400, 1, 1))}
    shifts = final(mechanism.with_noise(0.0), torch.zeros(1), flat(4, 1), **pushed).unique()
    deviation = final(mechanism, torch.zeros(100), flat(4, 100), runs=400).std()
    np.testing.assert_allclose(
        shifts / deviation, np.sort(mechanism.on_linear_loss(None).means), rtol=0.02
    )


def test_audits_reach_the_final_model_value_and_the_transcripts(audit):
    values = settings("identity", 1, 16, 1, 0.5) | {"models": 4000, "task.smoothness": 0.0}
    last = audit(values, RECIPE)
    assert separation(last.auc) == pytest.approx(0.5, abs=0.1) and last.verdict != "violated"
    every = audit(values | {"adversary.name": "transcript"}, RECIPE)
    rng, event = np.random.default_rng(0), made("identity", 1, 16, 1, 0.5)[1]
    remove, add = (
        monte_carlo.Sampler(event, side, ((side, 0),)).draw(rng, 20_000).losses
        for side in (True, False)
    )
    best = stats.mannwhitneyu(remove, -add).statistic / 20_000**2
    assert every.auc == pytest.approx(best, abs=0.025) and every.threat_model == "transcript"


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
        made("own.csv", 1, 2, 2, 1.0)


def test_correlated_noise_needs_bins():
    with pytest.raises(AuditError, match=r"^mechanism\.strategy: .*balls-in-bins"):
        dpaudit.account({"mechanism": {"sampling": "poisson", "strategy": "bsr"}})
