"""The user's choice of where jobs run, and the executor that it stands for."""

import math
from dataclasses import dataclass

from dpaudit.core.errors import AuditError
from dpaudit.execution.executor import Executor, Prepare
from dpaudit.execution.processes import IsolatedPool, LocalPool, WarmWorkers, fitting


@dataclass(frozen=True)
class Execution:
    """Where and how visibly jobs run. Of these, only `device` affects a score."""

    workers: int | None = None
    progress: bool = True
    device: str = "cpu"
    scheduler: str | None = None
    warm: WarmWorkers | None = None
    """The local workers, if they are to serve several executors."""

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 1:
            raise AuditError(f"workers: should be at least 1 (got {self.workers}).")

    def for_own_code(self, prepare: Prepare, bytes_each: int = 0) -> Executor:
        """An executor that may use this process. Each call needs `bytes_each` of memory."""
        if self.scheduler is not None:
            return _cluster(self.scheduler, prepare, math.inf)
        size = self.workers if self.device == "cpu" else 1
        return LocalPool(prepare, size, bytes_each, self.warm)

    def for_user_code(self, prepare: Prepare, default_workers: int, timeout: float) -> Executor:
        """An executor that survives a call which crashes, or takes over `timeout` seconds."""
        if self.scheduler is not None:
            return _cluster(self.scheduler, prepare, timeout)
        return IsolatedPool(prepare, self.workers or fitting(default_workers), timeout)


def _cluster(address: str, prepare: Prepare, timeout: float) -> Executor:
    from dpaudit.execution.dask import Cluster  # Dask is optional, and slow to import.

    return Cluster(address, prepare, timeout)
