"""Models that the user trained: planted data sets, checkpoints, and models without canaries."""

import copy
import functools
import math
from pathlib import Path

import pytest
import torch
import trainers
from helpers import SURE, cli_json
from safetensors.torch import save_file
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dpaudit
from dpaudit import AuditError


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
    assert dpaudit.audit_checkpoint("secret.npz", network(), confidence=SURE).epsilon_lower == 0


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
