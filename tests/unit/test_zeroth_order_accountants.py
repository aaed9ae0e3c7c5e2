import math

import numpy as np
import pytest
import torch
from helpers import ROOT

import dpaudit
from dpaudit.core.profiles import GaussianProfile
from dpaudit.core.training import Clipping
from dpaudit.tasks.settings import Supplied, TaskSettings
from dpaudit.tasks.task import Task

SETTING_A = ROOT / "attacks/zogd-hidden-state.toml"
SETTING_B = {
    "task.dimension": 10,
    "mechanism": {
        "directions": 1,
        "noise_std": 0.02,
        "learning_rate": 1.0,
        "directional_share": 0.9,
    },
}


@pytest.mark.parametrize(
    ("settings", "steps", "composition", "hidden_state"),
    [
        ({}, 1, 0.8492177463, 0.8552484106),
        ({}, 30, 5.7594814657, 5.1366599941),
        ({}, 100, 11.9525059293, 5.2841821108),
        ({}, 10_000, 364.2428399443, 5.2841826369),
        (SETTING_B, 300, 8.8803279700, 8.7550202125),
        (SETTING_B, 10_000, 98.8154402372, 9.0251104336),
    ],
)
def test_reference_values(settings, steps, composition, hidden_state):
    result = dpaudit.account(SETTING_A, settings | {"mechanism.steps": steps})
    assert result.upper_bounds["composition"] == pytest.approx(composition)
    assert result.upper_bounds["hidden_state"] == pytest.approx(hidden_state)
    assert result.epsilon_upper == pytest.approx(min(composition, hidden_state))
    mu = 2000.0 if settings else 526.4911064067351
    assert result.upper_bounds["output_perturbation"] == pytest.approx(
        GaussianProfile(mu).epsilon(1e-5)
    )


def exact_mus(rng, event, draws=60):
    """Given the directions, the final model of a quadratic without projection is Gaussian."""
    d, k, eta = event["dimension"], event["directions"], event["learning_rate"]
    known, beta = event["curvature"], event["directional_share"]
    hessian = np.diag(np.linspace(known["strong_convexity"], known["smoothness"], d))
    gap, covariance = np.zeros((draws, d, 1)), np.zeros((draws, d, d))
    for _ in range(event["steps"]):
        u = rng.normal(size=(draws, d, k))
        u = (
            np.linalg.qr(u).Q
            if event["orthonormal"]
            else u / np.linalg.norm(u, axis=1, keepdims=True)
        )
        step = np.eye(d) - eta / k * u @ u.mT @ hessian
        gap = step @ gap + 2 * eta * event["clip"] / (event["records"] * k) * u @ np.sign(
            u[:, :1].mT
        )
        noise = (eta * event["noise_std"]) ** 2 * (beta / k * u @ u.mT + (1 - beta) / d * np.eye(d))
        covariance = step @ covariance @ step.mT + noise
    return np.sqrt(gap.mT @ np.linalg.solve(covariance, gap)).ravel()


@pytest.mark.parametrize("seed", range(30))
def test_no_bound_falls_below_the_exact_quadratic_case(seed):
    rng = np.random.default_rng(seed)
    dimension, least = int(rng.integers(2, 12)), rng.uniform(0.1, 0.5)
    k, most = int(rng.integers(1, dimension)), least * rng.uniform(1, 1.8)
    mechanism = {
        "directions": k,
        "learning_rate": k / most * rng.uniform(0.2, 1.5),
        "directional_share": rng.uniform(0, 0.95),
        "noise_std": rng.uniform(0.005, 0.05),
        "steps": rng.choice([1, 5, 40, 200]),
        "orthonormal": seed % 5 > 0,
    }
    task = {"dimension": dimension, "strong_convexity": least, "smoothness": most}
    result = dpaudit.account(SETTING_A, {"task": task, "mechanism": mechanism})
    assert ("hidden_state" in result.upper_bounds) == mechanism["orthonormal"]
    epsilon = np.array([result.epsilon_upper])
    deltas = [GaussianProfile(mu).delta(epsilon) for mu in exact_mus(rng, result.event)]
    assert np.mean(deltas) <= 1e-5 * (1 + 1e-9)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"task.strong_convexity": 0}, "strongly convex"),
        ({"mechanism.clip": 0.5}, "Lipschitz"),
        ({"mechanism.directional_share": 1}, "isotropic"),
        ({"mechanism.directions": 20}, "fewer"),
        ({"mechanism.learning_rate": 41}, "contract"),
    ],
)
def test_the_hidden_state_bound_names_an_unmet_assumption(settings, reason):
    result = dpaudit.account(SETTING_A, settings)
    assert reason in result.refusals["hidden_state"] and "hidden_state" not in result.upper_bounds


def test_only_regularised_logistic_regression_vouches_for_real_data():
    mechanism = {"name": "noisy-zogd", "radius": 2.0, "clip": 9.0, "learning_rate": 1.0}
    recipe = {"mechanism": mechanism, "task.regularization": 0.5}
    assert "strongly convex" in dpaudit.account(recipe).refusals["hidden_state"]
    assert "hidden_state" in dpaudit.account(recipe, {"task.model": "linear"}).upper_bounds


def test_the_logistic_constants_bound_autograds():
    task = Task(
        TaskSettings(
            data="randhie", model="linear", records=40, regularization=0.3, precision="float64"
        ),
        0,
        Supplied(),
    )
    known, records, rows = task.curvature(3.0), task.problem.shared, np.arange(39)
    torch.manual_seed(0)
    for scale in (0.0, 1.0, 3.0):
        w = scale * torch.nn.functional.normalize(torch.randn(1, 20, dtype=torch.float64))
        hessian = torch.func.jacrev(
            torch.func.grad(lambda v: records.losses(v[None], rows).sum() / 40)
        )(w[0])
        spectrum = torch.linalg.eigvalsh(hessian)
        assert known.strong_convexity - 1e-12 <= spectrum[0] and spectrum[-1] <= known.smoothness
        gradients = torch.func.jacrev(lambda v: records.losses(v[None], rows)[0])(w[0])
        assert gradients.norm(dim=1).max() <= known.lipschitz
        total = torch.zeros_like(w)
        records.add_gradients(w, rows, Clipping(math.inf), total)
        torch.testing.assert_close(total[0], gradients.sum(0))
