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

with_opacus = functools.partial(trainers.with_opacus, steps=50)
by_hand = functools.partial(trainers.by_hand, noise=2.0, steps=50)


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


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "noise"), [("hooks", 2.0), ("ghost", 0.4)])
def test_gradient_canaries_through_opacus_audited_in_another_process(mode, noise):
    model, data = network(), noise_images(480)
    before = copy.deepcopy(model)
    planted = dpaudit.plant(data, "secret.npz", "gradient", 1000, model=model, seed=0)
    assert (
        torch.equal(model(data.tensors[0]), before(data.tensors[0])) and 900 < len(planted) <= 1000
    )
    torch.save({"model": with_opacus(model, planted, mode, noise=noise).state_dict()}, "model.pt")
    claim = ["--noise-multiplier", 2, "--sample-rate", 0.1, "--steps", 50]
    found, result = cli_json("checkpoint", "secret.npz", "model.pt", *claim)
    # Correct training has a power near 50% here, so it may be consistent or inconclusive.
    assert (found == 1) == (noise < 2) and result["canaries"] == 1000
    assert stats.norm.ppf(result["auc"]) * math.sqrt(2) == pytest.approx(
        0.707 / noise, rel=0.15, abs=0.2
    )
    assert "only if" in result["estimates"]["xiang_epsilon"]["condition"]
    assert "not a bound" in result["estimates"]["cosine_epsilon"]["condition"]


@pytest.mark.parametrize("as_dict", [False, True])
def test_text_canaries_on_a_classifiers_rows(as_dict):
    def classifier():
        return nn.Sequential(nn.Embedding(50, 8), nn.Flatten(), nn.Linear(80, 128), *network()[1:])

    torch.manual_seed(0)
    rows = list(zip(torch.randint(50, (200, 10)), torch.randint(4, (200,)), strict=True))
    if as_dict:
        rows = [{"input_ids": x.tolist(), "labels": int(y)} for x, y in rows]
    planted = dpaudit.plant(rows, "secret.npz", "text", 400, seed=0)
    pairs = [tuple(map(torch.as_tensor, row.values() if as_dict else row)) for row in planted]
    trained = overfit(classifier(), pairs)
    assert dpaudit.audit_checkpoint("secret.npz", trained, epsilon=1).verdict == "violated"


def test_text_canaries_on_a_language_models_rows():
    torch.manual_seed(0)
    planted = dpaudit.plant(torch.randint(400, (20, 3)), "secret.npz", "text", 200, seed=0)
    model, tokens = nn.Embedding(400, 400), torch.stack(list(planted))
    overfit(model, TensorDataset(tokens[:, :-1].flatten(), tokens[:, 1:].flatten()))
    assert dpaudit.audit_checkpoint("secret.npz", model, epsilon=1).verdict == "violated"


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
    attack = functools.partial(dpaudit.audit_membership, model, members, others, fair_coin=True)
    for result in (
        attack(),
        *(attack(attack=name, references=references) for name in ("lira", "rmia")),
    ):
        assert result.auc > 0.7 and "declared, and not checked" in result.warnings[0]
    with pytest.raises(AuditError, match="fair coins"):
        dpaudit.audit_membership(model, data, others, fair_coin=True)


def test_no_bound_unless_a_fair_coin_is_declared():
    """The model saw neither set, and only their sources differ."""
    model, inputs = nn.Linear(1, 2), torch.linspace(1, 2, 300)[:, None]
    model.weight.data = torch.tensor([[-1.0], [1.0]])
    sets = [(sign * inputs, torch.ones(300).long()) for sign in (1, -1)]
    result = dpaudit.audit_membership(model, *sets, epsilon=1.0, out="split")
    assert (result.verdict, result.auc, result.p_value) == ("inconclusive", 1.0, None)
    assert result.epsilon_lower == result.mu_lower == result.epsilon_gaussian == 0
    assert "--fair-coin" in result.cause and "at least" not in str(result)
    assert "at least" not in result.report.read_text() and not Path("split/gap.png").exists()
    assert dpaudit.report("split").verdict == "inconclusive"
    again = functools.partial(dpaudit.estimate, file="split/scores.csv", epsilon=1.0)
    assert (again().verdict, again(one_run=True).verdict) == ("inconclusive", "violated")
    unequal = dpaudit.audit_membership(model, sets[0], [part[:30] for part in sets[1]])
    assert unequal.verdict is None and unequal.epsilon_lower == 0
    declared = dpaudit.audit_membership(model, *sets, epsilon=1.0, fair_coin=True)
    assert declared.verdict == "violated"


def test_membership_matches_columns_by_name():
    rows = torch.rand(60, 2).tolist()
    Path("in.csv").write_text("a,b,id,sick\n" + "".join(f"{a},{b},x,1\n" for a, b in rows))
    Path("out.csv").write_text("sick,b,a,id\n" + "".join(f"1,{b},{a},y\n" for a, b in rows))
    Path("net.py").write_text("import torch\nmake = lambda: torch.nn.Linear(2, 2)")
    torch.save(nn.Linear(2, 2).state_dict(), "net.pt")
    words = "net.pt in.csv out.csv --model net.py:make --label sick --drop id --fair-coin"
    _, result = cli_json("membership", *words.split())
    assert result["auc"] == 0.5 and "--label sick --drop id --fair-coin" in result["command"]
