"""A script's processes. Each is a fork of the watched one, and so has a watch of its own."""

import atexit
import contextlib
import itertools
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import time
import types
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import Any

import torch

from dpaudit.core.errors import AuditError
from dpaudit.tracing.ledger import MOST_PROCESSES, Ledger
from dpaudit.tracing.watch import labels, rewriting
from dpaudit.tracing.watch.state import WatchState, around, is_users_file

HOW_TO_START = (
    "For a script that is started by torchrun, give --processes N. One that starts its own "
    "processes must do so with torch.multiprocessing.spawn."
)
ONCE = (
    "Only a script that starts its processes once, and trains in them alone, can be checked. "
    'Start them under `if __name__ == "__main__":`.'
)
_GRACE_SECONDS = 0.2


class Ranks:
    def __init__(self, state: WatchState, live: Callable[[Callable[[], Any], bool], None]) -> None:
        """`live(body, is_new)` runs a rank and writes its ledger. A new one has fresh seeds."""
        self.state, self.live = state, live
        self.peers: dict[int, Connection] = {}
        self.running: dict[int, int] = {}
        """The process id of each rank."""
        self.ledgers: list[Ledger] = []

    def watch(self) -> None:
        def joined(join: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            size = int(kwargs.get("world_size", os.environ.get("WORLD_SIZE", 1)))
            if size > self.state.processes:
                raise AuditError(f"The script expects {size} processes. {HOW_TO_START}")
            return join(*args, **kwargs)

        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Any other way of asking spoils a fork.
        around(torch.multiprocessing, "start_processes", self._spawn)
        around(torch.distributed, "init_process_group", joined)

    def launch(self, body: Callable[[], Any], count: int) -> None:
        """Run `body` in each rank, with the environment that torchrun gives."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, TORCHELASTIC_RUN_ID="none")
        os.environ.update(WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count), GROUP_RANK="0")

        def ranked(rank: int) -> Any:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), ROLE_RANK=str(rank))
            return body()

        self._start(ranked, count, is_new=True)
        self.join()

    def _spawn(
        self,
        _: Any,
        fn: Callable[..., Any],
        args: Iterable[Any] = (),
        nprocs: int = 1,
        join: bool = True,
        daemon: bool = False,
        start_method: str = "spawn",
    ) -> "Ranks | None":
        is_new = start_method != "fork"
        named = pickle.dumps(fn) if is_new else b""
        with self.state.busy():
            for tensor in labels.tensors_in(args) if is_new else ():
                tensor.share_memory_()

        def body(rank: int) -> Any:
            if is_new:
                self._import_again()
            return (pickle.loads(named) if is_new else fn)(rank, *args)

        self._start(body, nprocs, is_new)
        return None if join and self.join() else self

    def _import_again(self) -> None:
        """A spawned process runs the script's top level, and the user's modules, once more."""
        for name, module in list(sys.modules.items()):
            if is_users_file(getattr(module, "__dict__", {}).get("__file__") or "<"):
                del sys.modules[name]
        script, main = self.state.spec.script, types.ModuleType("__mp_main__")
        sys.modules["__main__"] = sys.modules["__mp_main__"] = main
        main.__file__ = str(script)
        exec(rewriting.compiled(script.read_bytes(), str(script)), vars(main))

    def _start(self, body: Callable[[int], Any], count: int, is_new: bool) -> None:
        state = self.state
        if state.is_rank or self.running or self.ledgers or state.ledger.steps:
            raise AuditError(ONCE)
        if not hasattr(os, "fork") or torch.cuda.is_initialized() or count > MOST_PROCESSES:
            raise AuditError(
                f"Up to {MOST_PROCESSES} processes can be watched, on Linux or macOS, if no GPU "
                "is used before they start."
            )
        ends: dict[tuple[int, int], Any] = {}
        for low, high in itertools.combinations(range(count), 2):
            ends[low, high], ends[high, low] = multiprocessing.Pipe()
        sys.stdout.flush()
        sys.stderr.flush()
        for rank in range(count):
            if child := os.fork():
                self.running[rank] = child
                continue
            try:
                self.peers = {peer: ends.pop((rank, peer)) for peer in range(count) if peer != rank}
                for end in ends.values():
                    end.close()
                atexit._clear()
                self.running, state.is_busy = {}, False
                state.is_rank, state.rank, state.processes = True, rank, count
                torch.set_num_threads(1)  # As under torchrun. A fork cannot use its parent's pool.
                self.live(lambda rank=rank: body(rank), is_new)  # type: ignore[misc]
            finally:
                os._exit(0)
        for end in ends.values():
            end.close()

    def pids(self) -> list[int]:
        return [*self.running.values()]

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        """Wait for the ranks. The first that fails ends them all."""
        files = {rank: self.state.spec.file(f"{rank}.ledger") for rank in self.running}
        ended: dict[int, Ledger] = {}
        try:
            while self.running:
                has_failed = any(one.failure for one in ended.values())
                time.sleep(_GRACE_SECONDS if has_failed else 0.005)
                for rank in [
                    r for r, pid in self.running.items() if os.waitpid(pid, os.WNOHANG)[0]
                ]:
                    del self.running[rank]
                    words = f"The script's rank {rank} died: it crashed or ran out of memory."
                    is_written = files[rank].exists()
                    ended[rank] = (
                        pickle.loads(files[rank].read_bytes())
                        if is_written
                        else Ledger(failure=words)
                    )
                if has_failed:
                    break
        finally:
            for pid in self.running.values():
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            self.running = {}
        if failed := [rank for rank, one in ended.items() if one.failure]:
            first = min(failed, key=lambda r: files[r].exists() and files[r].stat().st_mtime_ns)
            raise AuditError(ended[first].failure)
        self.ledgers += [ended[rank] for rank in sorted(ended)]
        if any(one.stopped for one in ended.values()):
            self.state.stop()
        return True

    def send(self, messages: dict[int, Any]) -> threading.Thread:
        """Start sending each peer its message. That blocks until they read it."""

        def write(packed: dict[int, bytes]) -> None:
            for peer in sorted(packed):
                with contextlib.suppress(OSError):
                    self.peers[peer].send_bytes(packed[peer])

        packed = {peer: pickle.dumps(message) for peer, message in messages.items()}
        (thread := threading.Thread(target=write, args=(packed,), daemon=True)).start()
        return thread

    def receive(self, peer: int) -> Any:
        self.state.is_waiting = True
        try:
            return pickle.loads(self.peers[peer].recv_bytes())
        except (EOFError, OSError):
            raise AuditError(f"The script's rank {peer} failed.") from None
        finally:
            self.state.is_waiting = False
