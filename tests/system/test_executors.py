"""What every executor on this machine promises, and the resume loop on top of them."""

import contextlib
import dataclasses
import functools
import importlib
import os
import sys
import time

import numpy as np
import psutil
import pytest

from dpaudit import AuditError
from dpaudit.execution.processes import IsolatedPool, LocalPool, WarmWorkers
from dpaudit.execution.resume import Call, Runner
from dpaudit.results.store import Store


@pytest.fixture(
    params=[
        LocalPool,
        functools.partial(LocalPool, size=3),
        lambda p: IsolatedPool(p, 2, timeout=60),
    ],
    ids=["here", "pool", "sandbox"],
)
def make(request):
    return request.param


def test_finished_calls_are_kept_and_never_repeated(make):
    @dataclasses.dataclass(frozen=True)
    class Square(Call):
        number: int

        @property
        def name(self):
            return str(self.number)

    def serve(call):
        if call.number == 7 and not os.path.exists("mended"):
            raise AuditError("Not yet.")
        return {"square": np.array(call.number**2), "mended": np.array(os.path.exists("mended"))}

    calls = [Square(number) for number in range(8)]
    with Store.claimed("a", {}) as store, make(lambda: serve) as executor:
        runner = Runner(executor, store, False)
        runner.run(calls[:4])
        with pytest.raises(AuditError, match="Not yet"):
            runner.run(calls)
        executor.restart()
        open("mended", "w").close()
        results = runner.run(calls)
    assert [result["square"] for result in results] == [n**2 for n in range(8)]
    assert not any(result["mended"] for result in results[:4]) and results[7]["mended"]


@pytest.mark.slow
def test_a_worker_that_is_replaced_for_its_growth_is_prepared_again():
    def prepare():
        kept = []

        def serve(call):
            kept.append(b"x" * 400_000_000 if call == 1 else b"")
            time.sleep(1.1)  # Loky looks at a worker's memory once a second.
            return os.getpid()

        return serve

    with IsolatedPool(prepare, 1, timeout=60) as executor:
        assert len({pid for _, pid in executor.require(range(3))}) == 2


def test_workers_kept_warm_start_once_and_serve_each_pool_its_own_code(tmp_path, monkeypatch):
    def served(function):
        def serve(call):
            return os.getpid(), function(call), "colorsys" in sys.modules

        with LocalPool(lambda: serve, 2, warm=warm) as pool:
            results = dict(pool.require(range(6)))
        theirs = {(pid, loaded) for pid, _, loaded in results.values() if pid != os.getpid()}
        return [results[call][1] for call in range(6)], theirs

    with contextlib.closing(WarmWorkers()) as warm:
        warm.preload(1, "colorsys")
        doubles, ((worker, is_loaded),) = served(lambda call: 2 * call)
        (tmp_path / "late_module.py").write_text("def negated(call):\n    return -call\n")
        monkeypatch.syspath_prepend(tmp_path)
        negatives, again = served(importlib.import_module("late_module").negated)
    assert doubles == [0, 2, 4, 6, 8, 10] and negatives == [0, -1, -2, -3, -4, -5]
    assert is_loaded and again == {(worker, True)} and not psutil.pid_exists(worker)


@pytest.mark.slow
def test_a_pools_worker_is_not_replaced_for_loading_its_data():
    def prepare():
        data = b"x" * 400_000_000
        return lambda call: time.sleep(0.6) or (os.getpid(), len(data))

    with LocalPool(prepare, 2) as pool:
        assert len({pid for _, (pid, _) in pool.require(range(10))}) == 2
