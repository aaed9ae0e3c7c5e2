"""What a check does to the user's files, and the files that it is told of."""

import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from routes import BY_HAND, SCRIPTS, check_script

import dpaudit
from dpaudit.execution import isolation

WRITER = """
import os, shutil, sqlite3, subprocess, torch
torch.save(torch.ones(3), {folder!r} + "/model.pt")
open("notes.txt", "a").write("more")
os.remove("old.txt")
os.makedirs("new", exist_ok=True)
sqlite3.connect({folder!r} + "/log.db").execute("create table if not exists t (x)")
subprocess.run("echo changed > {folder}/notes.txt", shell=True)
assert os.environ["WANDB_MODE"] == "disabled"
"""
READERS = {
    "csv": ("pd.read_csv(path).to_numpy()", lambda frame, path: frame.to_csv(path, index=False)),
    "parquet": ("pd.read_parquet(path).to_numpy()", pd.DataFrame.to_parquet),
    "npy": ("np.load(path)", lambda frame, path: np.save(path, frame.to_numpy())),
}


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def make_files():
    for name in ("model.pt", "notes.txt", "old.txt"):
        Path(name).write_text(name)


def test_a_script_changes_no_file_and_leaves_no_scratch(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path_factory.mktemp("scratch")))
    training = (SCRIPTS / "by_hand.py").read_text()
    Path("script.py").write_text(training + WRITER.format(folder=str(Path.cwd())))
    make_files()
    before = contents()
    assert check_script(Path("script").resolve(), **BY_HAND).verdict == "consistent"
    assert contents() == before and not list(scratch.glob("dpaudit-*"))


@pytest.mark.slow
def test_a_function_changes_no_file():
    source = f"{WRITER.format(folder=str(Path.cwd()))}\ntrain = lambda parameters, _: parameters"
    Path("trainer.py").write_text(source)
    make_files()
    before = contents()
    options = {"arrays": True, "records": 20, "runs": 1, "workers": 1, "progress": False}
    assert dpaudit.check("trainer.py:train", **options, **BY_HAND).verdict != "consistent"
    assert contents() == before


def test_a_file_outside_the_copy_is_never_given_to_be_changed():
    sandbox = isolation.Sandbox(copy=(Path.cwd() / "work", Path.cwd() / "copy"))
    with pytest.raises(dpaudit.AuditError, match="outside the working folder"):
        sandbox.writable(Path.cwd() / "records.pt")


def test_nothing_is_removed_through_a_link_to_a_real_folder():
    real, copy = Path("work").resolve(), Path("copy").resolve()
    (real / "linked").mkdir(parents=True)
    (file := real / "linked/cache.npy").touch()
    copy.mkdir()
    (copy / "linked").symlink_to(real / "linked")
    for sandbox in (isolation.Sandbox(copy=(real, copy)), isolation.Sandbox()):
        with pytest.raises(dpaudit.AuditError, match="outside"):
            sandbox.hide(file)
    with pytest.raises(dpaudit.AuditError, match="outside"):
        isolation.Sandbox(copy=(real, copy)).writable(file)
    assert file.exists()


def test_without_layers_a_process_works_in_a_copy(tmp_path_factory):
    make_files()
    before, scratch = contents(), tmp_path_factory.mktemp("scratch")
    source = f"""
import pathlib, subprocess
from dpaudit.execution import isolation
sandbox = isolation._copied(pathlib.Path({str(scratch)!r}), pathlib.Path({str(scratch)!r}))
open("notes.txt", "w").write("more")
print([path.name for path in sandbox.changed()])
if sandbox.is_sealed:
    subprocess.run("echo changed > {Path.cwd()}/old.txt", shell=True)
open({str(Path("model.pt").resolve())!r}, "w")
"""
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.stdout == "['notes.txt']\n" and "outside its folder" in done.stderr
    assert contents() == before


@pytest.mark.slow
def test_keep_makes_the_real_model_with_noise_of_its_own():
    digests = []
    for _ in range(2):
        result = check_script("by_hand", keep=True, stop_after=7, **BY_HAND)
        digests.append(hashlib.sha256(Path("weights.pt").read_bytes()).hexdigest())
        assert result.verdict == "consistent" and result.hashes["weights.pt"] == digests[-1]
        assert "the first 7 of 14" in result.warnings[1]
    assert digests[0] != digests[1]
    result = check_script("by_hand", "load=weights.pt", **BY_HAND)
    assert result.verdict == "consistent" and "loads weights from weights.pt" in result.findings[0]


@pytest.mark.slow_except("csv-standardise")
@pytest.mark.parametrize(
    ("kind", "switches", "verdict"),
    [
        ("csv", "", "consistent"),
        ("csv", "standardise", "violated"),
        ("parquet", "standardise", "violated"),
        ("npy", "warm-up", "violated"),
    ],
)
def test_a_data_file_brings_preprocessing_into_view(kind, switches, verdict):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(600, 12)).round(4)).add_prefix("x")
    reading, write = READERS[kind]
    write(frame.assign(label=(frame.x0 > 0).astype(int)), f"records.{kind}")
    loading = (
        f"import pandas as pd\npath = 'records.{kind}'\nrows = torch.tensor({reading})\n"
        "table = lambda *_: (rows[:, :12].float(), rows[:, 12].long())\nmain()\n"
    )
    Path("script.py").write_text(
        (SCRIPTS / "by_hand.py").read_text().removesuffix("main()\n") + loading
    )
    before = contents()
    result = check_script(Path("script").resolve(), switches, data=f"records.{kind}", **BY_HAND)
    assert result.verdict == verdict, result.cause
    assert result.premises["preprocessing"] != "not-checked" and contents() == before


def test_outside_a_check_marking_changes_nothing_and_imports_nothing():
    x, y = torch.ones(2), [0, 1]
    assert dpaudit.private(x) is x and dpaudit.private(x, y)[1] is y
    source = "import dpaudit, sys; dpaudit.private([1]); sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", source]).returncode == 0
