"""Many canaries in one model: the estimators, planted data sets, and models without canaries."""

import copy
import functools
import math
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import trainers
from helpers import ROOT, cli_json
from safetensors.torch import save_file
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dpaudit
from dpaudit import AuditError
from dpaudit.attacks import membership
from dpaudit.core.curves import TradeoffCurve
from dpaudit.estimators import one_run
from dpaudit.estimators.ranks import Ranking
from dpaudit.estimators.samples import IndependentRuns, ManyCanaries


@pytest.mark.parametrize(
    ("counts", "delta", "steinke", "mahloujifar", "xiang"),
    [
        ((100, 100, 75), 0.0, 0.702214, 0.404312, 0.872534),
        ((100, 100, 75), 1e-4, 0.699467, 0.404312, 0.872534),
        ((1000, 100, 75), 1e-4, 0.672985, 0.269495, 0.337129),
        ((100_000, 1510, 1439), 1e-5, 2.675851, 0.783859, 0.943823),
        ((10_000, 2500, 2136), 1e-5, 1.673540, 0.606218, 0.952364),
        ((1000, 100, 95), 1e-5, 2.165176, 0.786812, 0.975224),
    ],
)
def test_reference_values(counts, delta, steinke, mahloujifar, xiang):
    found = [one_run.Guesses(*counts)]
    ours = (
        one_run.steinke(found, delta, 0.05),
        one_run.mahloujifar(found, 0.05),
        one_run.xiang(found, 0.05),
    )
    assert ours == pytest.approx((steinke, mahloujifar, xiang), abs=5e-6)
    assert 0.05 <= one_run.curve_p_value(found[0], TradeoffCurve.from_mu(mahloujifar)) < 0.06


def test_the_cosine_estimate_recovers_a_gaussian_sum():
    rng = np.random.default_rng(0)
    canaries = rng.standard_normal((1200, 20_000), np.float32) / math.sqrt(20_000)
    released = canaries[:600].sum(0) + rng.standard_normal(20_000)
    cosines = canaries @ released / np.linalg.norm(released)
    assert one_run.cosine_estimate(cosines[:600], cosines[600:]) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("runs", [1, 12])
def test_bounds_hold_when_canaries_leak_together(runs):
    """One 30% coin per run releases all its canaries at 80% accuracy. That is 0.848-GDP."""
    rng, failures = np.random.default_rng(0), np.zeros(3)
    for _ in range(300):
        member = rng.random((runs, 100)) < 0.5
        accuracy = np.where(rng.random((runs, 1)) < 0.3, 0.8, 0.5)
        sample = ManyCanaries((member == (rng.random(member.shape) < accuracy)) * 1.0, member)
        failures += [
            sample.mu_lower(0.05) > 0.8485,
            sample.epsilon_lower(1e-5, 0.05) > math.log(4),
            sample.p_value(TradeoffCurve.from_mu(0.8485)) <= 0.05,
        ]
    assert failures.max() <= stats.binom.ppf(0.999, 300, 0.05)


@pytest.mark.parametrize("shape", [(1, 2826), (32, 1024)])
def test_tied_scores_show_no_leakage(shape):
    rng = np.random.default_rng(0)
    samples = [ManyCanaries(np.zeros(shape), rng.random(shape) < 0.5) for _ in range(10)]
    assert (
        sum(
            s.epsilon_lower(1e-5, 0.05) > 0 or s.p_value(TradeoffCurve.from_mu(0.01)) < 0.05
            for s in samples
        )
        <= 2
    )


def test_unfair_coins_are_refused():
    with pytest.raises(AuditError, match="fair coins"):
        ManyCanaries(np.zeros((1, 5000)), np.arange(5000)[None] < 4500)


def test_copies_are_corrected_by_group_privacy():
    assert TradeoffCurve.from_mu(0.2).for_group(7).auc == pytest.approx(
        TradeoffCurve.from_mu(1.4).auc, abs=2e-4
    )
    ranking = Ranking.of(*np.random.default_rng(0).normal([[2], [0]], size=(2, 2000)))
    one, four = IndependentRuns(ranking), IndependentRuns(ranking, 4)
    assert four.mu_lower(0.05) == one.mu_lower(0.05) / 4
    assert (
        one.epsilon_lower(0, 0.05) / 4
        <= four.epsilon_lower(0, 0.05) + 1e-5
        < one.epsilon_lower(0, 0.05) / 2
    )


def test_many_canaries_give_the_same_bound_from_a_tenth_of_the_models(audit):
    many = audit({"models": 200, "adversary.canaries": 96})
    assert many.scores.shape == (200, 96) and many.verdict == "consistent"
    assert 0.85 < many.mu_lower < 1 and many.epsilon_lower > 1.6  # As 2,000 models give on average.
    assert (
        audit({"adversary.canaries": 96, "claim.noise_multiplier": 2 / 0.75}).verdict == "violated"
    )


def noise_images(records=600):
    torch.manual_seed(0)
    return TensorDataset(torch.rand(records, 100), torch.randint(4, (records,)))


def network():
    return nn.Sequential(nn.Linear(100, 128), nn.ReLU(), nn.Linear(128, 4))


def overfit(model, dataset):
    x, y = next(iter(DataLoader(dataset, len(dataset))))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(300):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("kind", ["mislabelled", "blank"])
def test_planted_records_expose_training_without_privacy(kind):
    data = noise_images()
    planted = dpaudit.plant(data, "secret.npz", kind, 400, seed=0)
    assert Path("secret.npz").stat().st_mode & 0o077 == 0
    assert len(dpaudit.plant(data, "secret.npz", kind, 400)) == len(planted)  # Read, not redrawn.
    save_file(overfit(network(), planted).state_dict(), "model.safetensors")
    assert (
        dpaudit.audit_checkpoint("secret.npz", "model.safetensors", network, epsilon=1).verdict
        == "violated"
    )
    assert dpaudit.audit_checkpoint("secret.npz", network()).epsilon_lower < 0.3


@pytest.mark.parametrize(("mode", "noise", "status"), [("hooks", 2.0, 3), ("ghost", 0.4, 1)])
def test_gradient_canaries_through_opacus_audited_in_another_process(mode, noise, status):
    model, data = network(), noise_images(480)
    before = copy.deepcopy(model)
    planted = dpaudit.plant(data, "secret.npz", "gradient", 1000, model=model, seed=0)
    assert (
        torch.equal(model(data.tensors[0]), before(data.tensors[0])) and 900 < len(planted) <= 1000
    )
    torch.save(
        {"model": trainers.with_opacus(model, planted, mode, noise=noise).state_dict()}, "model.pt"
    )
    claim = ["--noise-multiplier", 2, "--sample-rate", 0.1, "--steps", 50]
    found, result = cli_json("checkpoint", "secret.npz", "model.pt", *claim)
    assert found == status and result["canaries"] == 1000
    assert stats.norm.ppf(result["auc"]) * math.sqrt(2) == pytest.approx(
        0.707 / noise, rel=0.15, abs=0.2
    )
    assert "only if" in result["estimates"]["xiang_epsilon"]["condition"]
    assert "not a bound" in result["estimates"]["cosine_epsilon"]["condition"]


class Payload:
    def __reduce__(self):
        return Path("ran").touch, ()


def test_a_checkpoint_is_never_unpickled_or_half_loaded():
    dpaudit.plant(noise_images(), "secret.npz", count=20)
    torch.save({"weight": Payload()}, "bad.pt")
    with pytest.raises(AuditError, match="could run code"):
        dpaudit.audit_checkpoint("secret.npz", "bad.pt", network)
    assert not Path("ran").exists()
    with pytest.raises(AuditError, match="has no '2"):
        dpaudit.audit_checkpoint("secret.npz", network()[:1].state_dict(), network)
    with pytest.raises(AuditError, match="other canaries"):
        dpaudit.plant(noise_images(), "secret.npz", count=30)


def test_a_model_without_canaries():
    data = noise_images(800)
    members, others, elsewhere = (TensorDataset(*data[i : i + 200]) for i in (0, 200, 400))
    model = overfit(network(), members)
    references = [overfit(network(), elsewhere) for _ in range(3)]
    attack = functools.partial(dpaudit.audit_membership, model, members, others)
    for result in (
        attack(),
        *(attack(attack=name, references=references) for name in ("lira", "rmia")),
    ):
        assert result.auc > 0.7 and "only if a fair coin" in result.warnings[0]
    with pytest.raises(AuditError, match="fair coins"):
        dpaudit.audit_membership(model, data, others)


def test_lira_is_the_gaussian_log_likelihood_ratio():
    references = np.array([[4.0], [8.0], [-1.0], [1.0]])
    score = membership.lira(np.array([3.0]), references, references > 2)
    expected = stats.norm.logpdf(3, 6, 2) - stats.norm.logpdf(3, 0, 1)
    assert score[0] == pytest.approx(expected + math.log(2))  # Up to a constant for all records.


def test_the_worked_examples(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["custom_canary.py", "200"])
    runpy.run_path(str(ROOT / "canaries/custom_canary.py"), run_name="__main__")
    assert "Report: " in capsys.readouterr().out
    result = runpy.run_path(str(ROOT / "canaries/language_model.py"))["main"](
        ["--tiny", "--epochs", "1"]
    )
    assert result.canaries == 500 and np.isfinite(result.scores).all()
