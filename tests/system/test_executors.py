"""What every executor on this machine promises, and the resume loop on top of them."""

import dataclasses
import functools
import os
import time

import numpy as np
import pytest

from dpaudit import AuditError
from dpaudit.execution.processes import LocalPool, Sandbox
from dpaudit.execution.resume import Call, Runner
from dpaudit.results.store import Store


@pytest.fixture(
    params=[LocalPool, functools.partial(LocalPool, size=3), lambda p: Sandbox(p, 2, timeout=60)],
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


def test_a_worker_that_is_replaced_for_its_growth_is_prepared_again():
    def prepare():
        kept = []

        def serve(call):
            kept.append(b"x" * 400_000_000 if call == 1 else b"")
            time.sleep(1.1)  # Loky looks at a worker's memory once a second.
            return os.getpid()

        return serve

    with Sandbox(prepare, 1, timeout=60) as executor:
        assert len({pid for _, pid in executor.require(range(3))}) == 2
