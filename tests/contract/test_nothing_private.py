"""A stored audit holds no secret of a command line, and no path that was not given."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, InProcess

import dpaudit
from dpaudit.results import redaction


def stored(folder):
    texts = (".json", ".toml", ".html", ".csv", ".tex")
    return "".join(path.read_text() for path in Path(folder).rglob("*") if path.suffix in texts)


@pytest.mark.parametrize(
    ("line", "secret"),
    [
        ("--hf_token correct", "correct"),
        ("--wandb-api-key=correct", "correct"),
        ("--db-password -correct", "correct"),
        ("db.password=correct", "correct"),
        ("AWS_SECRET_ACCESS_KEY=correct", "correct"),
        ("-p hunter2", "hunter2"),
        ("-phunter2", "hunter2"),
        ("--login alice:hunter2", "hunter2"),
        ("--noise-seed 48151623", "48151623"),
        ("--db postgresql://alice:hunter2@example.org/x", "hunter2"),
        ("--db=postgresql://alice:p@ss/word@example.org/x", "word"),
        ("https://example.org/data.csv?sig=correct", "correct"),
        ("https://example.org/hooks/T0a8Zk29XqL7mNb3Vc1R", "T0a8Zk29"),
        ("--hub hf_abcdefgh", "abcdefgh"),
        ("0123456789abcdef0123456789abcdef01234567", "0123456789abcdef"),
        ("--id AKIAIOSFODNN7EXAMPLE", "AKIAIOSFODNN7"),
        ('--config {"token":"correct"}', "correct"),
        ("--account correct-horse", "correct"),
    ],
)
def test_a_secret_is_hidden(line, secret, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "correct-horse" if "horse" in line else "other")
    kept = redaction.words(line.split())
    assert secret not in " ".join(kept) and redaction.words(kept) == kept


def test_ordinary_arguments_are_kept():
    words = shlex.split(
        "plain --epochs 3 --lr=1e-3 --bias -0.5 --model distilbert/distilgpt2 --device cuda:0 -v "
        "--max-tokens 128 --tokenizer gpt2 --out runs/first.pt optimizer.name=AdamW {weights} "
        "--seed {seed} --url https://example.org/data.csv --hidden 64,32 --net ResNet18"
    )
    assert redaction.words(words) == words


def test_a_command_is_stored_without_its_secrets(monkeypatch):
    monkeypatch.setattr("dpaudit.execution.options.Execution.for_user_code", _in_process)
    Path("train.py").write_text("import shutil, sys\nshutil.copy(sys.argv[1], sys.argv[3])")
    command = f"{sys.executable} -S train.py {{parameters}} {{records}} {{weights}} --token correct"
    claim = {"noise_multiplier": 1.0, "sample_rate": 0.5, "steps": 2}
    result = dpaudit.check(command=command, records=20, runs=1, **claim, out="a", progress=False)
    assert "--token HIDDEN" in result.command and "--token correct" not in stored("a")
    assert str(Path.cwd()) not in stored("a")


def _in_process(execution, prepare, workers, timeout):
    return InProcess(prepare, workers, timeout)


def test_relative_paths_stay_relative_and_the_audit_can_move(tmp_path, monkeypatch):
    study = tmp_path / "alice/study"
    study.mkdir(parents=True)
    monkeypatch.chdir(study.parent)
    inputs = np.random.default_rng(0).normal(size=(300, 3))
    np.savez(study / "data.npz", x=inputs, y=inputs[:, 0] > 0)
    shutil.copy(ROOT / "attacks/own_mechanism.py", study)
    name = (ROOT / "attacks/own-mechanism.toml").read_text().partition("own_mechanism.py:")[2]
    (study / "recipe.toml").write_text(
        'models = 20\ntask.data = "data.npz"\nsweep."mechanism.steps" = [2]\n'
        f'mechanism.name = "own_mechanism.py:{name.splitlines()[0]}'
    )
    options = {"workers": 1, "progress": False}
    first = dpaudit.run("study/recipe.toml", out="out", **options)
    assert "alice" not in stored("out") and "task.data=study/data.npz" in first.command
    study.parent.rename(tmp_path / "bob")
    monkeypatch.chdir(tmp_path)
    again = dpaudit.run("bob/out/recipe.toml", out="bob/out", **options)
    np.testing.assert_array_equal(again.points[0].scores, first.points[0].scores)


def test_an_audit_that_was_stored_with_absolute_paths_resumes(audit):
    inputs = np.random.default_rng(0).normal(size=(300, 3))
    np.savez("data.npz", x=inputs, y=inputs[:, 0] > 0)
    first = audit({"task.data": "data.npz"}, out="a")
    manifest = json.loads(Path("a/audit.json").read_text())
    manifest["identity"]["recipe"]["task"]["data"] = str(Path("data.npz").resolve())
    Path("a/audit.json").write_text(json.dumps(manifest))
    np.testing.assert_array_equal(audit({"task.data": "data.npz"}, out="a").scores, first.scores)
