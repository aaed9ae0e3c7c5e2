"""Reading a recipe, its overrides and its cases."""

import shlex
import tomllib
from pathlib import Path

import pytest
import tomli_w

import dpaudit
from dpaudit import AuditError
from dpaudit.recipes import loading
from dpaudit.results import provenance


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


def test_empty_cases_and_awkward_names_survive_the_printed_command():
    Path("a.toml").write_text(
        '[cases.plain]\n[cases."eps=0.5"]\nmechanism.epsilon = 0.5\n[cases.\'a "b".c\'.mechanism]\n'
    )
    grid = loading.load("a.toml")
    assert grid.cases == {"plain": {}, "eps=0.5": {"mechanism.epsilon": 0.5}, 'a "b".c': {}}
    words = shlex.split(provenance.command(grid.as_dict()))[3::2]
    assert loading.load(None, dict(map(loading.parse_override, words))).cases == grid.cases
    assert loading.load(tomllib.loads(tomli_w.dumps(grid.as_dict()))).cases == grid.cases
    picked = loading.load("a.toml", dict([loading.parse_override("case=eps=0.5")]))
    assert picked.recipes[0].mechanism.epsilon == 0.5


@pytest.mark.parametrize("text", ["a = " + "[" * 5000, "a" + ".a" * 50_000 + " = 1"], ids=len)
def test_deep_nesting_is_named(text):
    Path("a.toml").write_text(text)
    with pytest.raises(AuditError, match="nested too deeply"):
        loading.load("a.toml")
