"""Starting a script's runs, following their progress, and reading their ledgers."""

import contextlib
import hashlib
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from dpaudit.core.errors import AuditError
from dpaudit.execution import isolation
from dpaudit.tracing.ledger import Ledger, Progress, RunSpec

_SECONDS_BETWEEN_LINES = 10.0
StartRun = Callable[[RunSpec], int]
"""Starts a run, and returns its process id."""


@contextlib.contextmanager
def server(script: Path, scratch: Path) -> Iterator[StartRun]:
    words = [sys.executable, "-m", "dpaudit.tracing.watch.server", str(script), str(scratch)]
    environment = os.environ | {"PYTHONHASHSEED": "0", "PYTHONDONTWRITEBYTECODE": "1"}
    environment["PYTHONSAFEPATH"] = "1"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(words, env=environment, text=True, **pipes) as process:  # type: ignore[call-overload]

        def start(spec: RunSpec) -> int:
            spec.file("spec").write_bytes(pickle.dumps(spec))
            print(spec.file("spec"), file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise AuditError("The script's libraries could not be imported. See above.")
            return int(answer)

        yield start


@dataclass
class _Running:
    spec: RunSpec
    process: psutil.Process
    progress: bytes = b""
    moved: float = field(default_factory=time.monotonic)

    @property
    def steps(self) -> int:
        return max((one.steps for one in Progress.of_all(self.progress)), default=0)

    @property
    def hanging(self) -> str:
        """Words on the rank that others wait for."""
        waiting = [one.is_waiting for one in Progress.of_all(self.progress)[1:]]
        is_known = any(waiting) and not all(waiting)
        return (
            f" Its rank {waiting.index(False)} hangs, and others wait for it." if is_known else ""
        )

    def is_over(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return self.process.status() == psutil.STATUS_ZOMBIE
        return True

    def kill(self) -> None:
        with contextlib.suppress(psutil.Error):
            for one in (*self.process.children(recursive=True), self.process):
                with contextlib.suppress(psutil.Error):
                    one.kill()


@dataclass
class Launcher:
    scratch: Path
    start: StartRun
    timeout: float
    """The seconds for which a run may show no progress."""
    is_shown: bool
    workers: int = 1
    count: int = 0
    shown_at: float = field(default_factory=time.monotonic)

    @classmethod
    @contextlib.contextmanager
    def of(cls, script: Path, timeout: float, is_shown: bool) -> Iterator["Launcher"]:
        scratch = Path(tempfile.mkdtemp(prefix="dpaudit-")).resolve()
        try:
            with server(script, scratch) as start:
                yield cls(scratch, start, timeout, is_shown)
        finally:
            isolation.remove(scratch)

    def run(self, specs: Sequence[RunSpec]) -> list[Ledger]:
        """The ledgers of these runs. That of a run that failed says why."""
        waiting, running, done = list(specs), list[_Running](), dict[str, Ledger]()
        try:
            while waiting or running:
                while waiting and len(running) < self.workers:
                    self.count += 1
                    running.append(
                        _Running(spec := waiting.pop(0), psutil.Process(self.start(spec)))
                    )
                time.sleep(0.01)
                for one in running[:]:
                    if ledger := self._ledger(one):
                        done[one.spec.name] = ledger
                        running.remove(one)
                self._show(running)
        finally:
            for one in running:
                one.kill()
        return [done[spec.name] for spec in specs]

    def _ledger(self, run: _Running) -> Ledger | None:
        spec = run.spec
        if not run.is_over():
            with contextlib.suppress(OSError):
                if (progress := spec.file("progress").read_bytes()) != run.progress:
                    run.progress, run.moved = progress, time.monotonic()
            if time.monotonic() - run.moved < self.timeout:
                return None
            run.kill()
            return Ledger(
                failure=f"The script made no progress for {self.timeout:g} s, and timed out."
                f"{run.hanging} --timeout sets that limit."
            )
        isolation.remove(spec.file("sandbox"))
        if not spec.file("ledger").exists():
            return Ledger(failure="The script ended its process: it crashed or ran out of memory.")
        ledger: Ledger = pickle.loads(spec.file("ledger").read_bytes())
        if spec.file("out").exists():
            ledger.printed = hashlib.sha256(spec.file("out").read_bytes()).digest()
        return ledger

    def _show(self, running: Sequence[_Running]) -> None:
        if self.is_shown and running and time.monotonic() > self.shown_at + _SECONDS_BETWEEN_LINES:
            self.shown_at = time.monotonic()
            runs = (f"{one.spec.name.replace('-', ' ')}, at step {one.steps:,}" for one in running)
            print(f"Run {self.count}: {'; '.join(runs)}", file=sys.stderr, flush=True)
