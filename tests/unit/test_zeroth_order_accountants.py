import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import ROOT

import dpaudit
from dpaudit.accountants.shifts import Coupling
from dpaudit.accountants.zeroth_order import _closed_at_once
from dpaudit.core.events import Curvature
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
    ("settings", "steps", "composition", "at_once"),
    [
        ({}, 1, 0.8492177463, 0.8552484106),
        ({}, 30, 5.7594814657, 5.1366599941),
        ({}, 100, 11.9525059293, 5.2841821108),
        ({}, 10_000, 364.2428399443, 5.2841826369),
        (SETTING_B, 300, 8.8803279700, 8.7550202125),
        (SETTING_B, 10_000, 98.8154402372, 9.0251104336),
    ],
)
def test_reference_values(settings, steps, composition, at_once):
    result = dpaudit.account(SETTING_A, settings | {"mechanism.steps": steps})
    assert result.upper_bounds["composition"] == pytest.approx(composition)
    assert result.upper_bounds["hidden_state"] <= at_once * (1 + 1e-9)
    assert result.epsilon_upper == min(result.upper_bounds.values())
    mu = 2000.0 if settings else 526.4911064067351
    assert result.upper_bounds["output_perturbation"] == pytest.approx(
        GaussianProfile(mu).epsilon(1e-5)
    )


@pytest.mark.parametrize(
    ("mechanism", "sampled"),
    [
        ({}, 2.13),
        ({"steps": 10**8}, 2.13),
        ({"directional_share": 0.9, "learning_rate": 2.0, "steps": 150, "noise_std": 0.02}, 2.65),
    ],
)
def test_the_bound_is_near_a_sampled_estimate_of_the_same_coupling(mechanism, sampled):
    found = dpaudit.account(SETTING_A, {"mechanism": mechanism}).upper_bounds["hidden_state"]
    assert sampled <= found <= 1.02 * sampled


def test_the_bound_levels_off_without_strong_convexity():
    flat = {"task.strong_convexity": 0.0, "task.smoothness": 0.0, "mechanism.radius": 0.05}
    long, longer = (
        dpaudit.account(SETTING_A, flat | {"mechanism.steps": n}) for n in (10**4, 10**7)
    )
    assert long.epsilon_upper == pytest.approx(longer.epsilon_upper, rel=0.01)
    assert longer.epsilon_upper < long.upper_bounds["composition"] / 10


@pytest.mark.parametrize(("k", "d"), [(1, 2), (1, 6), (3, 7), (4, 5)])
def test_the_cells_lie_above_real_projections_for_convex_costs(k, d):
    span = np.linalg.qr(np.random.default_rng(0).normal(size=(200_000, d, k))).Q[:, :2]
    plane = span @ span.mT
    along = 0.6 * np.sqrt(plane[:, 0, 0]) + 0.3 * np.sqrt(np.linalg.eigvalsh(plane)[:, 1])
    across = np.sqrt(1 - plane[:, 0, 0].clip(max=1))
    x, y, chances = Coupling(k, d, 0.6, 0.3, 2.0, 10.0).outcomes
    assert chances.sum() == pytest.approx(1, abs=1e-12)
    for cost in (lambda x, y: x, lambda x, y: y, np.hypot, lambda x, y: np.exp(4 * x + y)):
        real = cost(along, across)
        error = 4 * real.std() / math.sqrt(len(real))
        assert real.mean() - error <= chances @ cost(x, y) <= 1.15 * real.mean()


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


@pytest.mark.slow_except("[0]", "[1]", "[3]", "[4]", "[5]", "[6]", "[7]", "[8]")
@pytest.mark.parametrize("seed", range(30))
def test_no_bound_falls_below_the_exact_quadratic_case(seed):
    rng = np.random.default_rng(seed)
    dimension, least = int(rng.integers(2, 12)), rng.uniform(0.1, 0.5)
    k, most = int(rng.integers(1, dimension)), least * (rng.uniform(1, 1.8) if seed % 3 else 1)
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
        ({"mechanism.clip": 0.5}, "Lipschitz"),
        ({"mechanism.directional_share": 1}, "isotropic"),
        ({"mechanism.directions": 20}, "fewer"),
    ],
)
def test_the_hidden_state_bound_names_an_unmet_assumption(settings, reason):
    result = dpaudit.account(SETTING_A, settings)
    assert reason in result.refusals["hidden_state"] and "hidden_state" not in result.upper_bounds


def test_only_regularised_logistic_regression_vouches_for_real_data():
    mechanism = {"name": "noisy-zogd", "radius": 2.0, "clip": 9.0, "learning_rate": 1.0}
    recipe = {"mechanism": mechanism, "task.regularization": 0.5}
    assert "convex, smooth" in dpaudit.account(recipe).refusals["hidden_state"]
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


def test_closing_the_gap_at_once_keeps_its_precision_in_a_large_model():
    """The reference is from exact moments. Differences of log-beta functions gave 8.504."""
    event = SimpleNamespace(
        directions=100, dimension=10**7, learning_rate=1.0, steps=10**8, radius=1.0
    )
    (profile,) = _closed_at_once(event, Curvature(1.0, 1.0, 1.0), (1e-3, 1.0, 0.7), 1e-5)
    assert profile.gaussian.mu == pytest.approx(8.722, abs=1e-3)
