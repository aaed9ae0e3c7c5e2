"""Results that earlier releases wrote, opened through the public interface.

The stored folders are never regenerated: they stand for the audits that users have kept. Those of
`checkpoint` also hold the manifest, the weights, and in `records.npz` the data set before and after
planting.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_kept
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dpaudit
from dpaudit.results import store

STORED = Path(__file__).parents[1] / "stored"
KINDS = [
    "run",
    "sweep",
    "check-function",
    "check-script",
    "estimate",
    "checkpoint",
    "checkpoint-mislabelled",
    "membership",
    "accountant",
]
PLANTED = {"gradient": "release-1/checkpoint", "mislabelled": "release-1/checkpoint-mislabelled"}


def copied(name):
    return Path(shutil.copytree(STORED / name, "kept"))


def network():
    """The architecture of the stored weights."""
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))


def assert_scores(result, name, tolerance=0.0):
    """The result has the scores and memberships of the stored folder `name`."""
    table = np.loadtxt(STORED / name / "scores.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(result.scores.ravel(), table[:, 0], rtol=tolerance, atol=tolerance)
    np.testing.assert_array_equal(result.member.ravel(), table[:, 1] == 1)


@pytest.mark.parametrize(
    "name",
    [
        "format-1",
        *(f"release-1/{kind}" for kind in KINDS),
        *(
            f"release-2/{kind}"
            for kind in ("sweep", "check-script", "checkpoint-gauge", "accountant")
        ),
    ],
)
def test_a_stored_result_opens_whole(name):
    stored = json.loads((STORED / name / "result.json").read_text())
    result = dpaudit.report(copied(name))
    assert_kept(stored, json.loads(result.to_json()))
    assert result.verdict == stored["verdict"]
    assert result.report.samefile("kept/report.html") and result.report.stat().st_size
    if "points" in stored:
        for index, point in enumerate(result.points):
            assert_scores(point, f"{name}/points/{index:03d}")
    elif stored.get("auc") is not None:
        assert_scores(result, name)


@pytest.mark.parametrize(
    ("name", "route"),
    [
        ("release-1/run", "recipe"),
        ("release-1/sweep", "sweep"),
        ("release-1/check-function", "probes"),
        ("release-1/check-script", "canaries"),
        ("release-1/estimate", "scores"),
        ("release-1/checkpoint", "canaries"),
        ("release-1/membership", "membership"),
        ("release-2/check-script", "inspections"),
        ("release-2/checkpoint-gauge", "gauge"),
        ("release-2/accountant", "accountant"),
    ],
)
def test_a_stored_result_gets_its_route(name, route):
    assert store.load(STORED / name).result.route == route


def test_a_stored_check_that_was_cut_short_gives_a_statement_no_epsilon():
    path = copied("release-2/check-script") / "result.json"
    stored = json.loads(path.read_text()) | {"command": "dpaudit check a.py --stop-after 5"}
    path.write_text(json.dumps(stored))
    statement = dpaudit.statement("kept")
    assert statement.epsilon is None and "only the first 5 steps" in statement.cause


def test_an_unfinished_run_resumes():
    """This pins audit.json with its fingerprint, the blocks' names and their random streams.

    The task is flat and the canary lies along one coordinate, so the fingerprint is the same
    however a processor rounds its sums.
    """
    folder = copied("release-1/run")
    finished, missing = folder / "blocks/000000.npz", folder / "blocks/000001.npz"
    (folder / "result.json").unlink()
    missing.unlink()
    before = finished.read_bytes(), finished.stat().st_mtime_ns
    result = dpaudit.run(folder / "recipe.toml", out=folder, workers=1, progress=False)
    assert (finished.read_bytes(), finished.stat().st_mtime_ns) == before
    assert sorted(folder.glob("blocks/*")) == [finished, missing]
    assert (folder / "result.json").is_file()
    assert_scores(result, "release-1/run", 1e-12)


@pytest.mark.parametrize("kind", PLANTED)
def test_a_stored_manifest_and_weights_give_the_stored_scores(kind):
    folder, model = copied(PLANTED[kind]), None if kind == "gradient" else network
    result = dpaudit.audit_checkpoint(
        folder / "manifest.npz", folder / "weights.safetensors", model
    )
    assert_scores(result, PLANTED[kind], 0.0 if kind == "gradient" else 1e-4)


@pytest.mark.parametrize("kind", PLANTED)
def test_a_stored_manifest_plants_the_same_records(kind):
    folder, model = copied(PLANTED[kind]), network()
    with np.load(folder / "records.npz") as arrays:
        records = {name: torch.from_numpy(array) for name, array in arrays.items()}
    planted = dpaudit.plant(
        TensorDataset(records["x"], records["y"]),
        folder / "manifest.npz",
        kind,
        60,
        model=model if kind == "gradient" else None,
    )
    x, y = next(iter(DataLoader(planted, len(planted))))
    torch.testing.assert_close((x, y), (records["planted_x"], records["planted_y"]), rtol=0, atol=0)
    weights = load_file(folder / "weights.safetensors")
    assert ("dpaudit_canaries.layer.weight" in weights) == (kind == "gradient")
    model.load_state_dict(weights, strict=True)
