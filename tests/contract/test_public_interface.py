"""The public interface, against the snapshot of every release. It may grow, but not change."""

import json
from pathlib import Path

import interface
import pytest

import dpaudit

SNAPSHOTS = sorted((Path(__file__).parents[1] / "stored/interface").glob("*.json"))


@pytest.fixture(scope="module")
def present():
    return interface.describe()


@pytest.mark.parametrize("snapshot", SNAPSHOTS, ids=lambda path: path.stem)
def test_every_released_interface_is_kept(snapshot, present):
    assert interface.breaks(json.loads(snapshot.read_text()), present) == []


def test_a_snapshot_reads_back_as_it_was_described(present):
    assert SNAPSHOTS and json.loads(interface.dumps(present)) == present


def test_the_tables_that_have_no_defaults_are_accepted():
    """[claim], [cases] and [sweep], whose keys no snapshot lists."""
    recipe = {
        "task": {"data": "flat"},
        "cases": {
            "point": {"claim": {"epsilon": 4.0, "threat_model": "final-model"}},
            "curve": {"claim": {"noise_multiplier": 3.0}},
        },
        "sweep": {"mechanism.steps": [2]},
    }
    assert [point.swept for point in dpaudit.account(recipe).points] == [
        {"case": case, "mechanism.steps": 2} for case in ("point", "curve")
    ]


def compared(section, old, new):
    return interface.breaks({section: {"f": old.split()}}, {section: {"f": new.split()}})


@pytest.mark.parametrize(
    ("section", "old", "new", "problem"),
    [
        ("commands", "* --out=None --json=False", "* --out=None", "--json is gone"),
        ("commands", "* --delta=1e-05", "* --delta=1e-06", "became --delta=1e-06"),
        ("commands", "* --set...=None", "* --set=None", "became --set=None"),
        ("recipes", "steps=250", "steps=100", "steps=250 became steps=100"),
        ("names", "auc delta", "delta", "auc is gone"),
        ("calls", "a=1", "a", "a=1 became a"),
        ("calls", "a", "a * b", "b is new and required"),
        ("calls", "a b", "b a", "positional order"),
        ("calls", "a b=1", "a * b=1", "positional order"),
        ("calls", "*rest", "a=1 *rest", "positional order"),
        ("calls", "a", "a /", "by name"),
    ],
)
def test_a_breaking_change_is_caught(section, old, new, problem):
    (found,) = compared(section, old, new)
    assert problem in found


def test_a_removed_command_is_caught():
    assert interface.breaks({"commands": {"f": ["*"]}}, {"commands": {}}) == ["f: it is gone"]


@pytest.mark.parametrize(
    ("section", "old", "new"),
    [
        ("names", "auc", "power auc"),
        ("calls", "a * b=1 c=2", "a=None d=3 * e=4 c=2 b=1 **rest"),
        ("commands", "file * --out", "file...=None * --new=0 --out=None"),
        ("recipes", "steps=250 path", "new=1 path=None steps=250"),
    ],
)
def test_growth_is_allowed(section, old, new):
    assert compared(section, old, new) == []
