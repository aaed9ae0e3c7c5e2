"""The command line, and the report that it leaves."""

import html.parser
import json
import pickle
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import BOUNDS, COMMAND, ROOT, cli, cli_json, sets

import dpaudit

SMALL = {"models": 300, "mechanism.steps": 4}


def tags(path):
    found, parser = [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(Path(path).read_text(encoding="utf-8"))
    return found


def test_a_run_leaves_a_result_a_report_and_a_command_that_repeats_it():
    broken = {"mechanism.noise_multiplier": 0, "claim.noise_multiplier": 2}
    status, result = cli_json("run", *sets(SMALL | broken), "--out", "a")
    assert (status, result["verdict"], result["epsilon_upper"]) == (1, "violated", "inf")
    assert result == json.loads(Path("a/result.json").read_text()) and result["format"] == 1
    assert Path("a/scores.csv").read_text().startswith("score,member\n")
    for name in ("gap", "roc", "scores"):
        assert Path(f"a/{name}.png").read_bytes()[:4] == b"\x89PNG"
        assert Path(f"a/{name}.pdf").read_bytes()[:4] == b"%PDF"
    sources = [attributes["src"] for _, attributes in tags("a/report.html") if "src" in attributes]
    assert len(sources) == 3 and all(source.startswith("data:") for source in sources)

    page = Path("a/report.html").read_bytes()
    Path("a/report.html").unlink()
    assert cli_json("report", "a") == (1, result) and Path("a/report.html").read_bytes() == page

    again = cli(*shlex.split(result["command"])[1:], "--out", "b")
    assert again.stdout.startswith("Violated") and "b/report.html" in again.stdout
    assert Path("b/scores.csv").read_bytes() == Path("a/scores.csv").read_bytes()


def test_an_unknown_flag_of_a_check_is_explained_and_the_help_is_plain():
    assert "go after `--`" in cli("check", "train.py", "--epochs", 3).stderr
    done = cli("check", "train.py", "--eps", 3)
    assert done.returncode == 2 and "Did you mean --epsilon?" in done.stderr
    assert "[default: 1e-05]" in (shown := cli("check", "--help").stdout) and "\\[" not in shown


def test_users_text_stays_text_and_their_prints_stay_out_of_json():
    name = "<img src=x onerror=a()>$\\frac$.py"
    Path(name).write_text("import os, torch\nos.write(1, b'hi')\nmake = torch.nn.Linear\n")
    sweep = {"sweep.task.model": json.dumps([f"{name}:make", "linear"])}
    status, result = cli_json("run", *sets(SMALL | sweep), "--out", "a")
    assert status == 3 and len(result["points"]) == 2
    assert not any("onerror" in attributes for _, attributes in tags("a/report.html"))
    assert "&lt;img src=x" in Path("a/report.html").read_text(encoding="utf-8")


def test_several_audits_make_one_report():
    for period in (1, 2):
        dpaudit.run(SMALL, {"adversary.period": period}, out=f"p{period}", progress=False)
    both = dpaudit.report("p1", "p2", out="both")
    assert [point.swept for point in both.points] == [{"adversary.period": p} for p in (1, 2)]
    assert both.report == Path("both/report.html") and Path("both/accuracy.png").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "--set", "mechanism.noise_multiplier=nan"], "mechanism.noise_multiplier"),
        (["run", "--set", "models"], "KEY=VALUE"),
        (["run", "missing.toml"], "missing.toml"),
        (["run", "--workers", "0"], "workers"),
        (["run", "--bogus"], "--bogus"),
        (["init", "los"], "'loss'"),
        (["report", "nowhere"], "holds no audit"),
        (["account", "--noise-multiplier", "1"], "sample_rate"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(words, message):
    done = cli(*words)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr and "Traceback" not in done.stderr


def test_user_code_that_exits_with_1_is_not_a_verdict():
    Path("net.py").write_text("import sys\nsys.exit(1)\n")
    done = cli("run", "--set", "task.model=net.py:make")
    assert done.returncode == 2 and 'net.py", line 2' in done.stderr


def test_account_prints_an_upper_bound_rounded_up():
    done = cli("account", "--noise-multiplier", "1", "--sample-rate", "0.1", "--steps", "10")
    assert done.returncode == 0 and "2.855" in done.stdout


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import dpaudit.cli.commands", "numpy"),
        ("import dpaudit; dpaudit.account(); dpaudit.init()", "torch"),
    ],
)
def test_light_commands_skip_heavy_imports(code, unwanted):
    check = f"{code}; import sys; sys.exit({unwanted!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_it_needs_no_torch_even_for_a_report():
    code = "import dpaudit, sys; dpaudit.estimate([1], [0], out='a'); exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_unusable_files_get_status_2():
    Path("empty.csv").touch()
    Path("one.csv").write_text("score,member\n1.5,1\n2.5,1\n")
    Path("a.pkl").write_bytes(pickle.dumps([1]))
    np.savez("a.npz", scores=np.array([{}], object), memberships=[1])
    for name, message in {
        "empty.csv": "empty",
        "one.csv": "one class",
        "a.pkl": "pickle",
        "a.npz": "pickle",
    }.items():
        done = cli("estimate", name)
        assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        (None, {}),
        (None, {"adversary.canaries": 20}),
        (None, {"adversary.canaries": 100}),
        (None, {"adversary.name": "blank", "adversary.copies": 16}),
        (None, {"anytime": True, "models": 250}),
        (ROOT / "attacks/landscape.toml", {"models": 500}),
    ],
)
def test_an_audits_own_scores_give_its_bounds_again(audit, recipe, settings):
    ran = audit(settings, recipe, out="a")
    again = dpaudit.estimate(file=shutil.copy("a/scores.csv", "copy.csv"))
    names = (*BOUNDS, "models", "canaries", "epsilon_gaussian_condition")
    assert [getattr(again, name) for name in names] == [getattr(ran, name) for name in names]


ESTIMATE = f"{shlex.join(COMMAND)} estimate --tp 99 --fn 1 --fp 1 --tn 99 --epsilon 1"


@pytest.mark.parametrize(
    "line",
    [
        f"{ESTIMATE} --json > /dev/full",
        f"PYTHONUNBUFFERED=1 {ESTIMATE} > /dev/full 2> /dev/full",
        f"{ESTIMATE} >&-",
        f"{shlex.join(COMMAND)} init > /dev/full",
    ],
    ids=["full", "unbuffered", "closed", "init"],
)
def test_a_result_that_cannot_be_written_is_a_failure(line):
    done = subprocess.run(line, shell=True, capture_output=True, text=True)
    assert done.returncode == 2 and "Traceback" not in done.stderr


@pytest.mark.parametrize("end", ["os._exit(1)", "os._exit(0)", "ctypes.CDLL(None).exit(1)"])
def test_a_sudden_exit_is_not_a_verdict(end):
    Path("mine.py").write_text(f"import ctypes, os\n{end}\n")
    done = cli("account", "--set", "mechanism.name=mine.py:Mine")
    assert done.returncode == 2 and "before it had a result" in done.stderr


def test_output_from_c_and_at_exit_stays_out_of_json():
    Path("mine.py").write_text(
        "import atexit, ctypes, os, dpaudit.extend\n"
        "ctypes.CDLL(None).printf(b'buffered')\n"
        "atexit.register(lambda: (os.write(1, b'late'), os._exit(1)))\n"
        "class Mine(dpaudit.extend.Mechanism):\n"
        "    def privacy_event(self, task): return self.gaussian_steps(task)\n"
    )
    assert cli_json("account", "--set", "mechanism.name=mine.py:Mine")[0] == 0
