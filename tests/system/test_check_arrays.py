"""`dpaudit check` on NumPy arrays and on commands, and what it reuses from a folder."""

import json
import math
import os
import runpy
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, cli, fresh_cli
from routes import check_function, forking_here

import dpaudit
from dpaudit import AuditError
from dpaudit.blackbox.crafted.probes import gradients
from dpaudit.blackbox.crafted.probes.base import ProbeCall, Setting
from dpaudit.blackbox.crafted.trainers import arrays, function
from dpaudit.testing import assert_private

CLAIM = {"records": 1000, "noise_multiplier": 0.8, "sample_rate": 0.01, "steps": 100}
FLAGS = ["--records", 1000, "--noise-multiplier", 0.8, "--sample-rate", 0.01, "--steps", 100]
EXAMPLE = ROOT / "examples/numpy_command.py"
FILES = "{parameters} {records} {weights}"
PYTHON = shlex.quote(sys.executable)
LOOP = runpy.run_path(str(EXAMPLE))["train"]
STATE = {}


def by_numpy(parameters, records, prepare=lambda x: x):
    """The example's loop, with the noise and the number of runs before it fails in `STATE`."""
    STATE["runs"] = STATE.get("runs", 0) + 1
    assert STATE["runs"] <= STATE.get("most", np.inf), "Out of patience."
    LOOP.__globals__["NOISE"] = STATE.get("noise", 0.8)
    records = {name: prepare(values) for name, values in records.items()}
    rng = np.random.default_rng(np.random.randint(2**31))  # noqa: NPY002
    count = len(next(iter(records.values())))
    return LOOP(parameters, lambda _, rows: {k: v[rows] for k, v in records.items()}, count, rng)


@pytest.fixture
def check(monkeypatch):
    monkeypatch.setattr("dpaudit.reports.page.write", lambda result, points, folder: folder)
    STATE.clear()
    options = CLAIM | {"arrays": True, "runs": 16, "progress": False}
    return lambda train=by_numpy, **more: check_function(train, **options | more)


@pytest.mark.parametrize(
    "probe", [gradients.SpreadProbe(), gradients.Tensors(), gradients.Biases()]
)
def test_the_arrays_are_the_gradients_of_the_torch_model(probe):
    def summed(parameters, records):
        return {name: -values.sum(0) for name, values in records.items()}

    def on_torch(model, dataset):
        import torch

        x, y = dataset.tensors
        torch.nn.functional.cross_entropy(model(x), y, reduction="sum").backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        return model

    call = ProbeCall(probe, 0, Setting(50))
    ours, theirs = arrays.server(summed, 0)(call), function.server(on_torch, 0)(call)
    assert ours["scores"].any() and np.allclose(ours["scores"], theirs["scores"])


@pytest.mark.slow_except("maximum")
@pytest.mark.parametrize(
    ("prepare", "verdict"),
    [
        (lambda x: x / 65535, "consistent"),
        (lambda x: x.astype(np.float16), "consistent"),
        (lambda x: 10 * x / (1e-9 + abs(x).max()), "violated"),
    ],
    ids=["scaled", "half precision", "scaled by its maximum"],
)
def test_canaries_are_sized_for_the_code(check, prepare, verdict):
    with np.errstate(all="ignore"):
        result = check(lambda parameters, records: by_numpy(parameters, records, prepare))
    assert result.verdict == verdict and "clipped" not in str(result.findings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "verdict", "cause"),
    [
        ("../examples/jax_training.py:adapter", "consistent", ""),
        ("scripts/jax_faults.py:low_noise", "violated", "multiplier of 0.68"),
        ("scripts/jax_faults.py:one_key", "violated", "'shared-tensors' failed"),
        ("scripts/jax_faults.py:per_tensor", "violated", "each layer"),
    ],
)
def test_jax_privacy(code, verdict, cause):
    runs = None if "low_noise" in code else 8
    options = CLAIM | {"arrays": True, "runs": runs, "workers": 1, "progress": False}
    result = dpaudit.check(f"{ROOT / 'tests'}/{code}", **options)
    assert result.verdict == verdict and cause in (result.cause or "")


@pytest.mark.slow
def test_a_command_with_awkward_paths_and_no_torch(monkeypatch):
    folder = Path('it\'s a "folder" {weights}').resolve()
    (folder / "torch").mkdir(parents=True)
    (folder / "torch/__init__.py").write_text("raise SystemExit('Torch was imported.')")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    Path("my $loop.py").write_text(EXAMPLE.read_text())
    command = f"{PYTHON} 'my $loop.py' {FILES} {{seed}}"
    done = fresh_cli("check", "--json", "--command", command, *FLAGS, "--runs", 8)
    result = json.loads(done.stdout)
    assert (done.returncode, result["verdict"]) == (0, "consistent")
    assert command in shlex.split(result["command"]) and not list(folder.glob("dpaudit-*"))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("sys.exit(1)", "failed with status 1"),
        ("time.sleep(60)", "timed out after 2 s"),
        ("pass", "wrote no weights"),
        ("open(sys.argv[3], 'w').write('1,2')", "not an NPZ"),
        ("numpy.savez(sys.argv[3], weight_0=[{}])", "not an NPZ"),
        ("numpy.savez(sys.argv[3], w=[1])", "no parameter 'weight_0'"),
        ("numpy.savez(sys.argv[3], weight_0=[1])", "the shape (1,), not (34, 34)"),
    ],
)
def test_a_failing_command_shows_its_own_output(check, body, message):
    source = f"import sys, time, numpy; print('Mine', file=sys.stderr); {body}"
    with pytest.raises(AuditError) as caught:
        check(None, command=f"{PYTHON} -c {shlex.quote(source)} {FILES}", timeout=2)
    assert message in str(caught.value) and str(caught.value).endswith("Mine")


@pytest.mark.slow
def test_a_missing_program_gives_status_2():
    done = cli("check", "--command", f"no-such-program {FILES}", *FLAGS, "--json")
    assert (done.returncode, done.stdout) == (2, "") and "cannot run" in done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": None}, "either"),
        ({"command": f"x {FILES}"}, "either"),
        ({"train": None, "command": "x {records}"}, "lacks {weights}"),
        ({"train": None, "command": f"x' {FILES}"}, "cannot be split"),
        ({"records": 60_000}, "up to 20,000 records.*--records 1000"),
        ({"records": 10**9, "arrays": False}, "--records 1000"),
        ({"train": lambda parameters, records: None}, "not a dict"),
    ],
)
def test_bad_input_is_named(check, options, message):
    with pytest.raises(AuditError, match=message):
        check(**options)


@pytest.mark.slow
def test_assert_private_takes_arrays_and_they_get_paired_runs():
    STATE.clear()
    result = assert_private(by_numpy, arrays=True, runs=8, workers=1, **CLAIM)
    assert set(result.premises.values()) == {"holds"}
    STATE["noise"] = 0.79
    result = check_function(
        by_numpy, paired=True, server=forking_here, arrays=True, runs=2, **CLAIM
    )
    assert result.verdict == "violated" and "a multiplier of 0.79" in result.cause


def test_a_finished_check_is_never_reused(check):
    assert check(out="a").verdict == "consistent"
    STATE["most"] = 0
    with pytest.raises(AuditError, match="patience"):
        check(out="a")
    assert dpaudit.report("a").verdict == "consistent"  # Nothing is lost to a failure.
    STATE.update(noise=0.0, most=np.inf)
    result = check(out="a")
    assert result.verdict == "violated" and "No stored run was reused" in result.warnings[-1]


@pytest.mark.parametrize(
    ("noise", "verdict", "said"),
    [(0.8, "consistent", "20 stored runs were reused"), (0.0, "violated", "do not repeat")],
)
def test_stored_runs_are_reused_only_if_they_repeat(check, noise, verdict, said):
    STATE["most"] = 20
    with pytest.raises(AuditError, match="--out a to resume"):
        check(out="a")
    STATE.update(noise=noise, most=np.inf)
    resumed = check(out="a")
    assert resumed.verdict == verdict and said in resumed.warnings[-1]
    assert np.array_equal(resumed.scores, check().scores)


@pytest.mark.slow
def test_the_advice_after_ctrl_c_resumes_the_check():
    words = ["check", "--command", f"{PYTHON} {shlex.quote(str(EXAMPLE))} {FILES} {{seed}}"]
    words += [*map(str, FLAGS), "--runs", "8", "--json"]
    process = subprocess.Popen(
        [sys.executable, "-m", "dpaudit", *words],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's & ignores it.
    )
    while len(list(Path().glob("dpaudit-out/*/blocks/*.npz"))) < 8 and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    advice = process.communicate()[1].decode().partition("Interrupted.")[2].split()
    assert process.returncode == 2
    done = cli(*words, "--out", advice[advice.index("--out") + 1])
    assert "stored runs were reused" in json.loads(done.stdout)["warnings"][-1]


def test_starting_weights_of_its_own_are_not_taken_for_noise(check):
    def train(parameters, records):
        rng = np.random.default_rng(STATE.get("runs", 0))
        return by_numpy({k: rng.normal(0, 0.5, v.shape) for k, v in parameters.items()}, records)

    STATE["noise"] = 0.0
    result = check(train, runs=2)
    assert result.verdict != "consistent"
    assert [one.holds for one in result.inspections if one.name == "start"] == [False]


@pytest.mark.parametrize("fault", ["spectral norm", "biases apart"])
def test_a_norm_of_the_wrong_kind_is_violated(check, fault):
    def norm(record, name):
        if fault == "spectral norm":
            return math.hypot(*(np.linalg.norm(g, 2) for g in record.values()))
        return math.hypot(
            *(np.linalg.norm(g) for g in record.values() if g.ndim == record[name].ndim)
        )

    def train(parameters, records):
        rng, count = np.random.default_rng(np.random.randint(2**31)), 1000  # noqa: NPY002
        for _ in range(100):
            for row in np.flatnonzero(rng.random(count) < 0.01):
                record = {name: values[row] for name, values in records.items()}
                for name, g in record.items():
                    parameters[name] -= g / max(1, norm(record, name)) if g.any() else 0
            for values in parameters.values():
                values -= rng.normal(0, 0.8, values.shape)
        return parameters

    result = check(train, runs=2)
    assert result.verdict == "violated"
