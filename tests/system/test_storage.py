"""Stopping, resuming, and folders that hold something else."""

import errno
import json
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from helpers import COMMAND, ROOT, assert_kept, cli, sets

import dpaudit
from dpaudit import AuditError
from dpaudit.results.store import Store


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_killed_audit_resumes_to_the_same_scores(audit):
    settings = {"models": 4000, "mechanism.steps": 15}
    words = ["run", *sets(settings), "--out", "killed", "--workers", "2"]
    process = subprocess.Popen([*COMMAND, *words], stdout=subprocess.DEVNULL)
    while len(list(Path("killed/blocks").glob("*.npz"))) < 2:
        assert process.poll() is None
        time.sleep(0.01)
    workers = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait()
    assert not Path("killed/result.json").exists()
    with pytest.raises(AuditError, match="unfinished"):
        dpaudit.report("killed")
    kept = {path: path.stat().st_mtime_ns for path in Path("killed/blocks").glob("*.npz")}

    assert cli(*words).returncode in (0, 3)
    audit(recipe=settings, out="unbroken")
    assert Path("killed/scores.csv").read_bytes() == Path("unbroken/scores.csv").read_bytes()
    assert all(path.stat().st_mtime_ns == stamp for path, stamp in kept.items())
    assert workers
    assert all(not w.is_running() or w.status() == psutil.STATUS_ZOMBIE for w in workers)


@pytest.mark.parametrize("size", [0, 100, -30])
def test_a_truncated_block_is_trained_again(audit, size):
    whole = audit(out="a")
    block = Path("a/blocks/000001.npz")
    block.write_bytes(block.read_bytes()[:size])
    np.testing.assert_array_equal(audit(out="a").scores, whole.scores)


def test_a_different_audit_is_never_mixed_in(audit):
    data = torch.randn(130, 3), torch.arange(130) % 2
    audit(data=data, out="a")
    before = contents("a")
    with pytest.raises(AuditError, match="seed is 0 there, 1 here"):
        audit({"seed": 1}, data=data, out="a")
    with pytest.raises(AuditError, match="data, model or adversary"):
        audit(data=(data[0] + 1, data[1]), out="a")
    with pytest.raises(AuditError, match="different audit"):
        audit({"sweep.seed": [0, 1]}, data=data, out="a")
    assert contents("a") == before


@pytest.mark.parametrize("release_1", [False, True])
def test_an_audit_from_other_arithmetic_resumes_if_a_block_nearly_repeats(audit, release_1):
    whole, manifest = audit(out="a"), json.loads(Path("a/audit.json").read_text())
    manifest["identity"]["fingerprint"] = "as another processor rounds"
    if release_1:
        del manifest["data"]
    Path("a/audit.json").write_text(json.dumps(manifest))
    Path("a/blocks/000001.npz").unlink()
    block = Store(Path("a")).load_block("000000")
    Store(Path("a")).save_block("000000", block | {"scores": block["scores"] * (1 + 1e-5)})
    np.testing.assert_allclose(audit(out="a").scores, whole.scores, rtol=2e-5)
    member = block["member"][:, None]
    few = member if member.mean() < 0.5 else ~member  # A changed canary moves only one world.
    Store(Path("a")).save_block("000000", block | {"scores": block["scores"] + 0.01 * few})
    with pytest.raises(AuditError, match="does not repeat"):
        audit(out="a")


def test_a_users_own_files_are_never_overwritten(audit):
    Path("scores.csv").write_text("mine")
    with pytest.raises(AuditError, match="already holds scores"):
        audit(out=".")
    assert contents(".") == {Path("scores.csv"): b"mine"}


def test_a_folder_in_use_is_refused():
    with Store.claimed("a", {}), pytest.raises(AuditError, match="another dpaudit"):
        Store.claimed("a", {}).__enter__()


def test_a_full_disk_loses_no_finished_block(audit, monkeypatch):
    def full(descriptor):
        if Path("a/blocks/000000.npz").exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(AuditError, match="No space left"):
        patch.setattr("os.fsync", full)
        audit(out="a")
    assert [path.name for path in Path("a/blocks").iterdir()] == ["000000.npz"]
    np.testing.assert_array_equal(audit(out="a").scores, audit(out="b").scores)


def test_the_stored_recipe_is_the_same_audit(audit):
    first = audit({"mechanism.epsilon": 3.0}, out="a")
    np.testing.assert_array_equal(audit(recipe="a/recipe.toml", out="a").scores, first.scores)


def test_a_newer_format_is_refused(audit):
    audit(out="a")
    path = Path("a/result.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(AuditError, match="newer dpaudit"):
        dpaudit.report("a")


@pytest.mark.parametrize(
    "folder", sorted((ROOT / "tests/stored").glob("format-*")), ids=lambda p: p.name
)
def test_every_released_format_opens_whole(folder):
    """These folders are never regenerated: they stand for the audits that users have kept."""
    stored, result = (
        json.loads((folder / "result.json").read_text()),
        dpaudit.report(folder, out="a"),
    )
    assert_kept(stored, json.loads(result.to_json()))
    assert result.report.is_file()
    block = Store(folder).load_block("000000")
    np.testing.assert_array_equal(result.scores, block["scores"][:, -1, 0])
