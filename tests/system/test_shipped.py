"""The recipes and worked examples in the repository."""

import runpy

import pytest
import torch
from helpers import ROOT, write_cifar


@pytest.mark.slow_except("broken")
@pytest.mark.parametrize("path", sorted((ROOT / "attacks").glob("*.toml")), ids=lambda p: p.stem)
def test_every_shipped_recipe_runs(path, audit):
    pictures = {"task.data": "digits"} if "fashion-mnist" in path.read_text() else {}
    if "cifar" in path.stem:
        write_cifar("cifar", 10)
        pictures = {"task.folder": "cifar", "task.hidden": [4], "mechanism.steps": 2}
        pictures["mechanism.batch_size"] = 8
    if "language" in path.stem:
        pictures = {"mechanism.steps": 3}
    result = audit({"models": 100} | pictures, recipe=path)
    assert (result.verdict == "violated") == ("broken" in path.stem)


@pytest.mark.slow
def test_the_worked_examples(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["custom_canary.py", "200"])
    runpy.run_path(str(ROOT / "canaries/custom_canary.py"), run_name="__main__")
    assert "Report: " in capsys.readouterr().out
    torch.manual_seed(0)
    runpy.run_path(str(ROOT / "examples/own_loop.py"), run_name="__main__")
    assert "Consistent" in capsys.readouterr().out
    result = runpy.run_path(str(ROOT / "examples/language_model.py"))["main"](
        ["--tiny", "--epochs", "1"]
    )
    assert result.verdict == "consistent"
    assert result.apparent_noise_multiplier == pytest.approx(0.8, rel=0.2)
