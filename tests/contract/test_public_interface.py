"""Every name that the manual shows exists: functions, commands, flags, recipe keys and fields."""

import functools
import re
import tomllib

import pytest
import typer
from helpers import ROOT, cli

import dpaudit
from dpaudit.adversaries import ADVERSARIES, Custom
from dpaudit.cli.commands import app
from dpaudit.mechanisms import MECHANISMS
from dpaudit.mechanisms.plugin import Plugin
from dpaudit.tasks.settings import TaskSettings

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MANUAL = "\n".join(page.read_text("utf-8") for page in PAGES).replace("\\\n", "")
FLAGS = {
    name: {flag for one in command.params for flag in one.opts + one.secondary_opts} | {"--help"}
    for name, command in typer.main.get_command(app).commands.items()
}
SECTIONS = {
    "task": [TaskSettings],
    "mechanism": [*MECHANISMS.values(), Plugin],
    "adversary": [*ADVERSARIES.values(), Custom],
}


def test_the_functions_and_classes():
    shown = set(re.findall(r"(?<![\w/-])dpaudit\.((?:testing\.|extend\.)?\w+)", MANUAL))
    assert shown >= {"run", "check", "plant", "testing.assert_private", "extend.Mechanism"}
    for name in shown:
        functools.reduce(getattr, name.split("."), dpaudit)


def test_the_commands_and_their_flags():
    shown = re.findall(
        r"(?m)(?:^|`|bin/)dpaudit ([a-z-]+)((?: [^`\n#]*)?)(?:`|#|(?<![.,])$)", MANUAL
    )
    shown = [(name, rest) for name, rest in shown if name in FLAGS or " --" in rest]
    assert {name for name, _ in shown} == FLAGS.keys()
    for name, rest in shown:
        own = re.sub(r"'[^']*'", "", rest).partition(" -- ")[0]
        assert set(re.findall(r"--[a-z][\w-]*", own)) <= FLAGS[name], (name, rest)


@pytest.mark.parametrize("section", SECTIONS)
def test_the_keys_of_a_recipe(section):
    shown = set(re.findall(rf"(?<=[`\" ]){section}\.([a-z_]+)\b(?![.(])", MANUAL))
    assert shown and shown <= {key for kind in SECTIONS[section] for key in kind.model_fields}


def test_the_fields_of_a_result():
    table = MANUAL.partition("## Fields")[2].partition("## ")[0]
    shown = set(re.findall(r"`(\w+)`", " ".join(re.findall(r"(?m)^\| (`[^|]*)\|", table))))
    assert "epsilon_lower" in shown and shown <= dpaudit.Result.model_fields.keys()


def test_the_version_has_its_upgrade_steps():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert cli("--version").stdout == f"dpaudit {version}\n"
    assert f"## To {version}\n" in (ROOT / "CHANGELOG.md").read_text()
