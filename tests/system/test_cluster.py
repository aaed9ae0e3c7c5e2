"""A real Dask scheduler and two worker processes, all bound to 127.0.0.1."""

import json
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import ROOT

import dpaudit
from dpaudit import AuditError
from dpaudit.execution import dask as clusters
from dpaudit.execution.executor import Failure

SETTINGS = {"models": 6000, "mechanism.steps": 10}


@pytest.fixture
def dask(tmp_path):
    """The scheduler's address, and its process followed by the workers'."""

    def start(kind, *words):
        command = [sys.executable, "-m", f"distributed.cli.dask_{kind}", "--host", "127.0.0.1"]
        command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0", *words]
        processes.append(subprocess.Popen(command, stderr=subprocess.DEVNULL))

    processes, file = [], tmp_path / "scheduler.json"
    try:
        start("scheduler", "--port", "0", "--scheduler-file", file)
        for words in (["--no-nanny"], []):
            start("worker", "--scheduler-file", file, "--nthreads", "1", *words)
        with clusters.distributed.Client(scheduler_file=str(file), timeout=60) as client:
            client.wait_for_workers(2, timeout=60)
        yield json.loads(file.read_text())["address"], processes
    finally:
        for process in processes:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
                process.kill()
            process.wait()


def kill_midway(process, folder):
    def watch():
        while len(list(Path(folder).glob("blocks/*.npz"))) < 3 and process.poll() is None:
            time.sleep(0.01)
        process.kill()

    threading.Thread(target=watch, daemon=True).start()


@pytest.mark.slow
def test_a_killed_worker_changes_no_score(audit, dask):
    address, processes = dask
    with clusters.Cluster(address, dict) as cluster:
        assert cluster.most_on_one_machine() == 2
    local = audit(SETTINGS, out="local")
    kill_midway(processes[1], "remote")
    remote = audit(SETTINGS, out="remote", scheduler=address)
    assert processes[1].poll() is not None
    np.testing.assert_array_equal(remote.scores, local.scores)


@pytest.mark.slow
def test_a_lost_scheduler_loses_no_finished_block(audit, dask):
    address, processes = dask
    kill_midway(processes[0], "a")
    with pytest.raises(AuditError, match="was lost"):
        audit(SETTINGS, out="a", scheduler=address)
    assert len(list(Path("a").glob("blocks/*.npz"))) >= 3
    np.testing.assert_array_equal(audit(SETTINGS, out="a").scores, audit(SETTINGS, out="b").scores)


@pytest.mark.slow
def test_a_check_on_a_cluster(dask):
    Path("train.py").write_text(
        "import torch\n"
        "def train(model, dataset):\n"
        "    x, y = map(torch.stack, zip(*dataset))\n"
        "    torch.nn.functional.cross_entropy(model(x), y).backward()\n"
        "    for p in model.parameters():\n"
        "        p.data -= p.grad + 1e-6 * torch.randn_like(p)\n"
        "    return model\n"
    )
    options = {"records": 100, "epsilon": 1.0, "runs": 16, "progress": False}
    remote = dpaudit.check("train.py:train", scheduler=dask[0], **options)
    assert remote.verdict == "violated"
    np.testing.assert_array_equal(
        remote.scores, dpaudit.check("train.py:train", workers=1, **options).scores
    )
    program = f"{sys.executable} {ROOT / 'examples/numpy_command.py'}"
    command = program + " {parameters} {records} {weights} {seed}"
    claim = {"noise_multiplier": 1.6, "sample_rate": 0.01, "steps": 100, "records": 1000, "runs": 1}
    assert dpaudit.check(command=command, scheduler=dask[0], **claim).verdict == "violated"
    with clusters.Cluster(dask[0], lambda: time.sleep, timeout=0.2) as cluster:
        results = dict(cluster.map([0, 60]))
    assert results[0] is None and isinstance(results[60], Failure)


@pytest.mark.slow
def test_a_function_of_data_on_a_cluster(dask):
    code = f"{ROOT}/examples/mechanisms.py:"
    options = {"neighbours": code + "TEN", "epsilon": 0.7, "runs": 40_000, "progress": False}
    remote = dpaudit.check(code + "sparse_vector_5", scheduler=dask[0], **options)
    local = dpaudit.check(code + "sparse_vector_5", workers=1, **options)
    assert remote.verdict == "violated" and remote.witness == local.witness


def test_an_unreachable_scheduler_is_named(audit, monkeypatch):
    monkeypatch.setattr(clusters, "_CONNECT_SECONDS", 1)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # Held, and never listened on.
        with pytest.raises(AuditError, match=r"^scheduler: cannot reach"):
            audit(scheduler=f"tcp://127.0.0.1:{ours.getsockname()[1]}")
