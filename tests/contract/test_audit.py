"""Whole audits through `dpaudit.run`."""

import itertools

import numpy as np
import pytest
import torch
from helpers import ROOT
from torch import nn
from torch.utils.data import TensorDataset

import dpaudit
from dpaudit import AuditError
from dpaudit.adversaries import ADVERSARIES
from dpaudit.estimators import auc, tail
from dpaudit.estimators.ranks import Ranking
from dpaudit.game.blocks import Job
from dpaudit.mechanisms import MECHANISMS
from dpaudit.recipes import loading
from dpaudit.recipes.experiment import Experiment
from dpaudit.tasks.settings import Supplied


def toy(records=200):
    inputs = torch.randn(records, 4, generator=torch.Generator().manual_seed(0))
    return inputs, (inputs[:, 0] > 0).long()


def job_for(settings, **supplied):
    return Job.of(Experiment.of(loading.load(settings).recipes[0], Supplied(**supplied)))


def test_correct_training_is_consistent_and_the_audit_tight(audit):
    result = audit({"models": 5000, "mechanism.steps": 16, "mechanism.epsilon": 4.0})
    assert result.verdict == "consistent" and result.detectable_noise_ratio > 0.75
    assert result.epsilon_upper == pytest.approx(4)
    assert auc.separation(result.auc) == pytest.approx(0.925, abs=0.1)
    assert result.epsilon_clopper_pearson < result.epsilon_lower < result.epsilon_gaussian
    assert [stop.steps for stop in result.trajectory] == [2, 4, 6, 8, 10, 12, 14, 16]


def test_three_quarters_of_the_claimed_noise_is_violated(audit):
    noise = {"mechanism.noise_multiplier": 0.75 * 4.3, "claim.noise_multiplier": 4.3}
    result = audit({"models": 2000, "mechanism.steps": 16, **noise})
    assert result.verdict == "violated" and result.claim.epsilon < result.epsilon_upper


@pytest.mark.parametrize("seed", range(4))
def test_24_models_are_inconclusive(audit, seed):
    assert audit({"models": 24, "seed": seed}).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("noise", "epsilon", "verdict"),
    [(0.0, 1.0, "violated"), (8.0, 1.0, "consistent"), (0.0, 6.0, "inconclusive")],
)
def test_a_claim_of_one_epsilon(audit, noise, epsilon, verdict):
    assert audit({"mechanism.noise_multiplier": noise, "claim.epsilon": epsilon}).verdict == verdict


def test_replace_one_doubles_the_separation_and_breaks_an_add_remove_claim(audit):
    adjacency = {"mechanism.adjacency": "replace-one", "claim.adjacency": "add-remove"}
    result = audit({"models": 1000, **adjacency})
    assert auc.separation(result.auc) == pytest.approx(2, abs=0.25)
    assert result.epsilon_upper == pytest.approx(9.997256) and result.verdict == "violated"


def test_a_canary_with_no_effect_shows_leakage_at_most_at_the_stated_rate():
    """1,000 audits of 64 trained models, with one block for each."""
    settings = {
        "models": 256_000,
        "task.model": "linear",
        "mechanism": {"steps": 2, "batch_size": 8},
    }
    job = job_for(settings | {"adversary.name": "<python>"}, data=toy(), adversary=no_effect)
    positives = np.zeros(2)
    for index in range(1000):
        block = job(index)
        scores, member = block["scores"][:64, -1, 0], block["member"][:64, 0]
        ranking = Ranking.of(scores[member], scores[~member])
        epsilon = tail.epsilon_lower(tail.counts(ranking), 1e-5, 0.05)
        positives += [epsilon > 0, auc.mu_lower(ranking, 0.05) > 0]
    assert positives.max() <= 73


def no_effect(setup):
    real = setup.pushing(torch.ones_like(setup.start), "")
    return dpaudit.Strategy(setup.pushing(0 * setup.start, "").canary, real.attack, "No effect.")


def test_an_attack_without_power_is_inconclusive(audit):
    assert audit({"models": 1000}, adversary=no_effect).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("simulation", "ranking"),
    list(itertools.product(["noisy", "noiseless"], ["per-step", "final"])),
)
def test_the_simulation_finds_a_feature_that_is_always_zero(simulation, ranking):
    inputs, targets = toy()
    inputs[:, 2] = 0
    adversary = {"simulation": simulation, "ranking": ranking}
    job = job_for({"task.model": "linear", "adversary": adversary}, data=(inputs, targets))
    assert "weight[0, 2]" in job.strategy.description


def test_a_sequence_of_gradients_is_inserted_in_order(audit):
    gradients = np.zeros((2, 10))
    gradients[0, 3], gradients[1, 7] = 0.25, 9.0
    np.save("gradients.npy", gradients)
    adversary = {"name": "gradient-sequence", "path": "gradients.npy", "period": 2}
    settings = {"task.model": "linear", "adversary": adversary, "mechanism.noise_multiplier": 0}
    result = audit(settings, data=(torch.zeros(128, 4), torch.arange(128) % 2))
    expected = 0.1 / 128 * (0.25**2 + 0.5**2) / 0.5  # The direction is in clip norms.
    np.testing.assert_allclose(result.scores, expected * result.member, atol=1e-7)


def test_the_loss_baseline_sees_a_mislabelled_record_without_noise(audit):
    result = audit({"adversary.name": "loss", "mechanism.noise_multiplier": 0})
    assert result.auc == 1 and result.epsilon_upper == np.inf


def test_own_module_and_dataset_in_several_processes(audit):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(
                nn.Linear(4, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 2)
            )

        def forward(self, x):
            return self.layers(x)

    model, settings = Net(), {"models": 600, "mechanism.batch_size": 8, "mechanism.steps": 2}
    before = [p.clone() for p in model.parameters()]
    one, three = (
        audit(settings, model=model, data=TensorDataset(*toy()), workers=n, out=str(n))
        for n in (1, 3)
    )
    np.testing.assert_array_equal(one.scores, three.scores)
    assert all(map(torch.equal, before, model.parameters()))
    assert "Lower bound" in one._repr_html_() and not one.accuracy.held_out


def test_diverged_models_are_kept_and_reported(audit):
    result = audit({"mechanism.learning_rate": 1e38, "adversary.name": "loss"})
    assert len(result.scores) == 200 and "not finite" in result.findings[0]


def test_a_sweep_pays_for_its_points(audit):
    sweep = audit({"sweep": {"adversary.period": [1, 2], "mechanism.epsilon": [1.0, 4.0]}})
    assert [point.swept["adversary.period"] for point in sweep.points] == [1, 1, 2, 2]
    assert [round(point.epsilon_upper, 6) for point in sweep.points] == [1, 4, 1, 4]
    assert {point.false_alarm for point in sweep.points} == {0.001 / 4}
    assert sweep.p_value == min(1, 4 * min(point.p_value for point in sweep.points))


def test_a_model_that_does_not_fit_the_data_is_blamed(audit):
    with pytest.raises(AuditError, match=r"(?s)task\.model.*shapes"):
        audit(model=nn.Linear(3, 10))
    with pytest.raises(AuditError, match="10 classes"):
        audit(model=nn.Linear(64, 3))


@pytest.mark.parametrize(
    "name", [name for name in [*MECHANISMS, *ADVERSARIES] if name != "gradient-sequence"]
)
def test_every_mechanism_and_adversary_keeps_the_contract(name, tmp_path):
    """From its starter recipe: repeatable blocks of finite, distinct scores in both worlds."""
    (tmp_path / "starter.toml").write_text(dpaudit.init(name))
    recipe = loading.load("starter.toml", {"models": 24, "mechanism.steps": 3}).recipes[0]
    experiment = Experiment.of(recipe, Supplied())
    first, again = Job.of(experiment)(0), Job.of(experiment)(0)
    np.testing.assert_array_equal(first["scores"], again["scores"])
    assert np.isfinite(first["scores"]).all() and len(set(first["scores"][:, -1, 0])) > 1
    assert experiment.upper(3).epsilon_upper > 0


@pytest.mark.parametrize("path", sorted((ROOT / "attacks").glob("*.toml")), ids=lambda p: p.stem)
def test_every_shipped_recipe_runs(path, audit):
    pictures = {"task.data": "digits"} if "fashion-mnist" in path.read_text() else {}
    result = audit({"models": 100} | pictures, recipe=path)
    assert (result.verdict == "violated") == ("broken" in path.stem)
