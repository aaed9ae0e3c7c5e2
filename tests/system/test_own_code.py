"""Audits of the user's own model, data and adversary."""

import dataclasses
import random

import numpy as np
import pytest
import torch
from helpers import toy
from torch import nn
from torch.utils.data import TensorDataset

import dpaudit
from dpaudit import AuditError


@pytest.mark.slow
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


def test_files_are_found_beside_the_recipe(audit, tmp_path):
    (folder := tmp_path / "study").mkdir()
    (folder / "net.py").write_text(
        "from torch import nn\n"
        "def make(features, classes): return nn.Linear(features, classes)\n"
        "def push(setup): return [0.0, 9.0, 0, 0, 0, 0]\n"
    )
    rows = [f"{i % 7},5;0;{'yes' if i % 7 > 3 else 'No'}" for i in range(200)]
    (folder / "data.csv").write_text("\n".join(["Survey", "a;b;answer", *rows]))
    (folder / "recipe.toml").write_text(
        'task = { data = "data.csv", model = "net.py:make" }\nadversary.name = "net.py:push"\n'
    )
    result = audit({"models": 50, "mechanism.noise_multiplier": 0}, recipe="study/recipe.toml")
    assert result.auc == 1 and result.accuracy.mean > 0.95


def test_a_change_of_class_weights_is_never_taken_for_the_same_audit(audit):
    x, y = toy()
    y[:8], y[-20:] = 0, 2  # The changed class is in none of the first records.

    def run(weight, **options):
        loss = nn.CrossEntropyLoss(torch.tensor([1, 1, weight]), reduction="sum")
        settings = {"models": 50, "mechanism.batch_size": len(x) // 2, "mechanism.steps": 4}
        return audit(settings, data=TensorDataset(x, y), loss=loss, **options).scores

    first = run(1.0)
    assert not np.allclose(run(0.01), first) and np.array_equal(run(1.0), first)
    run(1.0, out="a")
    with pytest.raises(AuditError, match="holds a different audit"):
        run(0.01, out="a")


def test_a_loss_from_python_is_in_the_command_and_the_stored_recipe(audit):
    result = audit({"models": 20}, data=toy(), loss=nn.MultiMarginLoss(), out="a")
    assert result.command.endswith("data=..., loss=...)")
    with pytest.raises(AuditError, match="Pass `loss=` again"):
        audit(recipe="a/recipe.toml", data=toy())


def test_no_call_changes_the_callers_random_state(audit, monkeypatch):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()  # noqa: NPY002

    def factory():
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002
        return nn.Linear(4, 2)

    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda seed: pytest.fail("Seeded CUDA."))
    model, data = nn.Linear(4, 2), TensorDataset(*toy())
    before = states()
    audit({"models": 20}, model=factory, data=data)
    dpaudit.audit_membership(model.state_dict(), data, data, factory)
    dpaudit.plant(data, "secret.npz", "gradient", 10, model=model)
    assert states() == before


def test_an_adversary_names_its_threat_model_and_reuses_a_canary(audit):
    def watcher(setup):
        built_in = setup.built_in("random-dimension")
        direction = built_in.canary.at(0).slopes[0]
        return dataclasses.replace(built_in, attack=lambda seen: sum(seen.transcript) @ direction)

    result = audit({"adversary.threat_model": "transcript"}, adversary=watcher)
    assert result.threat_model == "transcript" and result.auc > 0.65
