"""alpha-NormEC and Clip21 as audited."""

import math

import pytest
from helpers import ROOT

from dpaudit.estimators.auc import separation

NORMEC = ROOT / "attacks" / "normec.toml"
AGGREGATE_MU = 2 * math.sqrt(50) / (2 * math.sqrt(100))


@pytest.mark.parametrize(
    ("settings", "share"),
    [
        ({}, 0.873),
        ({"mechanism.server_normalization": True, "task.dimension": 50, "mechanism.clients": 4,
          "mechanism.noise_multiplier": 10.0}, 0.814),
        ({"adversary.slope": 0.5}, 0.163),
    ],
    ids=["crafted", "normalising server", "ordinary gradient"],
)  # fmt: skip
def test_the_crafted_client_stays_ahead_of_its_memory(audit, settings, share):
    result = audit({"models": 20000} | settings, recipe=NORMEC)
    assert separation(result.auc) / AGGREGATE_MU == pytest.approx(share, abs=0.06)
    assert result.verdict != "violated"


@pytest.mark.parametrize(
    "leak", [("noise_in_memory", True, False), ("memory_start", "gradient", "zero")]
)
@pytest.mark.parametrize("name", ["normec", "clip21"])
def test_the_leaky_variants_violate_the_aggregate_claim(audit, name, leak):
    key, trained, claimed = leak
    settings = {"mechanism.name": name, f"mechanism.{key}": trained, f"claim.{key}": claimed}
    recipe = {"models": 2000, "task": {"data": "flat", "dimension": 1}, "mechanism.clients": 100}
    result = audit(settings, recipe=recipe)
    assert result.verdict == "violated" and result.epsilon_lower < result.epsilon_upper
    assert result.claim.epsilon < result.epsilon_upper


@pytest.mark.parametrize("name", ["normec", "clip21"])
def test_it_learns_from_clients_with_unlike_data(audit, name):
    recipe = {
        "models": 16,
        "task.model": "linear",
        "mechanism": {"name": name, "heterogeneity": 1.0},
    }
    assert audit({"mechanism.noise_multiplier": 0.05}, recipe=recipe).accuracy.mean > 0.6
