import math
from pathlib import Path

import pytest

import dpaudit
from dpaudit import AuditError
from dpaudit.recipes import loading


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"mechanism.noise_multipler": 1},
            "mechanism.noise_multipler: .*'mechanism.noise_multiplier'",
        ),
        ({"steps": 3}, "steps: .*'mechanism.steps'"),
        ({"mechansim.steps": 3}, "mechansim: .*'mechanism'"),
        ({"mechanism.noise_multiplier": -1}, "mechanism.noise_multiplier: .* 0"),
        ({"mechanism.clip": math.nan}, "mechanism.clip: .*finite"),
        ({"mechanism.steps": 2.5}, "mechanism.steps: .*integer"),
        ({"mechanism.steps": True}, "mechanism.steps: .*integer"),
        (
            {"mechanism.epsilon": 1, "mechanism.noise_multiplier": 1},
            "mechanism.epsilon: .*not both",
        ),
        ({"mechanism.batch_size": 10**9}, "mechanism.batch_size: .*training records"),
        ({"mechanism.name": "dpsgd"}, "mechanism.name: .*'dp-sgd'"),
        ({"mechanism.sampling": "poisson", "adversary.period": 2}, "adversary.period: "),
        ({"mechanism": 3}, "mechanism: "),
        ({"adversary.period": 5}, "adversary.period: .*never be used"),
        ({"adversary.name": "missing.py:factory"}, "adversary.name: there is no file"),
        ({"claim.epsilon": -1}, "claim.epsilon: "),
        ({"claim.noise": 1}, "claim.noise: unknown key"),
        ({"models": 10**13}, "models: .*memory"),
        ({"task.hidden": [10**6, 10**6]}, "task.hidden: .*memory"),
        ({"task.hidden": [0]}, "task.hidden: "),
        ({"task.data": "digit"}, "task.data: .*'digits'"),
        ({"task.data": "fashion-mnist", "task.folder": "."}, "task.folder: "),
        ({"task.data": "randhie", "task.model": "cnn"}, "task.model: .*images"),
        ({"confidence": 95}, "confidence: "),
        ({"sweep.mechanism.steps": []}, "sweep.mechanism.steps: "),
        ({"sweep.mechanism.batch_size": [8, 10**9]}, "mechanism.batch_size: "),
    ],
)
def test_a_bad_setting_is_named_before_anything_is_written(audit, settings, message):
    with pytest.raises(AuditError, match=f"^{message}"):
        audit(settings)
    assert list(Path().iterdir()) == []


def test_the_starter_recipe_is_the_default():
    Path("starter.toml").write_text(dpaudit.init(), encoding="utf-16", newline="\r\n")
    assert (
        loading.load("starter.toml").recipes[0].as_dict() == loading.load(None).recipes[0].as_dict()
    )


def test_an_override_displaces_its_alternative_and_a_swept_key():
    base = {"mechanism": {"noise_multiplier": 3.0}, "sweep": {"mechanism.steps": [1, 2]}}
    grid = loading.load(base, {"mechanism.epsilon": 2, "mechanism.steps": 7})
    assert not grid.sweep and grid.values["mechanism"] == {"epsilon": 2, "steps": 7}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a.b=poisson", ("a.b", "poisson")),
        ("a=[8, 4]", ("a", [8, 4])),
        ("a=.5", ("a", 0.5)),
        ('sweep."a.b"=[loss,x]', ("sweep.a.b", ["loss", "x"])),
    ],
)
def test_overrides_are_read_as_typed(text, expected):
    assert loading.parse_override(text) == expected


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


def test_an_empty_recipe_is_not_taken_for_the_default():
    Path("empty.toml").write_text("\n")
    with pytest.raises(AuditError, match="is empty"):
        dpaudit.run("empty.toml")


def test_one_case_can_be_picked():
    base = {"cases": {"short": {"mechanism.steps": 3}, "long": {"mechanism.steps": 9}}}
    grid = loading.load(base, {"case": "long"})
    assert not grid.is_sweep and grid.recipes[0].mechanism.steps == 9
    with pytest.raises(AuditError, match="'short'"):
        loading.load(base, {"case": "shrt"})


def test_a_key_left_from_another_adversary_is_explained():
    with pytest.raises(AuditError, match="belongs to another adversary"):
        loading.load({"adversary": {"name": "loss", "canaries": 1}})
