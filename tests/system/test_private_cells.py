"""No cell of a user's table reaches what a whole command prints or stores."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import cli

import dpaudit

RNG = np.random.default_rng(0)
REAL, COINS = RNG.normal(size=80).round(3), np.arange(80) % 2
SECRET = "zanzibar"


def assert_private(shown):
    stored = {path.name: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}
    assert {"result.json", "audit.json", "report.html"} <= stored.keys()
    assert [name for name, content in stored.items() if SECRET.encode() in content.lower()] == []
    assert SECRET not in str(shown).lower()


def rows(pattern):
    return "".join(pattern.format(x=x, c=c) + "\n" for x, c in zip(REAL, COINS, strict=True))


TABLES = {
    "classes, categories and a title": (
        "Zanzibar clinic\nbmi,ward,label\n0.5,zanzibar z,zanzibar rare\n1.5,b,Zanzibar 0\n"
        + rows("{x},zanzibar w{c},zanzibar {c}"),
        None,
    ),
    "a first row like a header": ("zanzibar a,zanzibar b\n" + rows("ward {c},class {c}"), 2),
    "a title like a header": ("Zanzibar clinic,Dr Zanzibar\n" + rows("{x},{c}"), None),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_run(name):
    content, label = TABLES[name]
    Path("a.csv").write_text(content)
    settings = {"task.data": "a.csv", "task.label": label, "models": 20}
    settings |= {"mechanism.steps": 2, "mechanism.sample_rate": 1.0}
    assert_private(dpaudit.run(settings, out="out", workers=1, progress=False))


SCORES = {
    "a title and groups": "Zanzibar\nscore,member,who\n" + rows("{x},{c},zanzibar {x}"),
    "a title like a header": "Zanzibar loss,Zanzibar members\n" + rows("{x},{c}"),
    "a comment like a header": "# Zanzibar split\n" + rows("{x} {c}"),
    "a name beside the scores": json.dumps(
        {"name": "zanzibar loss", "in": list(REAL[:40]), "out": list(REAL[40:])}
    ),
}


@pytest.mark.parametrize("name", SCORES)
def test_an_estimate(name):
    Path("a.txt").write_text(SCORES[name])
    told = {"score_column": "1"} if name == "a title like a header" else {}
    assert_private(dpaudit.estimate(file="a.txt", epsilon=1, out="out", **told))


def test_the_command_line_with_a_sheet_and_two_worlds():
    with pd.ExcelWriter("a.xlsx") as book:
        for sheet in ("pilot", "final"):
            frame = pd.DataFrame({"Zanzibar": REAL + 9, "Zanzibar too": REAL})
            frame.to_excel(book, sheet_name=sheet, index=False)
    flags = ["--sheet", "final", "--in-column", 1, "--out-column", 2]
    done = cli("estimate", "a.xlsx", *flags, "--epsilon", 1, "--out", "out")
    assert done.returncode == 1, done.stderr
    assert_private(done.stdout + done.stderr)
    assert " ".join(map(str, flags)) in dpaudit.report("out").command
