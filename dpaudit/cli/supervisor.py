"""Running a command in a child process, so that no sudden exit can be taken for a verdict.

The user's code runs inside the command, and `os._exit` or a C library can end it with any status.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

FAILURE = 2


def supervised(command: Callable[[], int]) -> NoReturn:
    """Exit with the status that `command` returns, or with `FAILURE` if it never does."""
    if not hasattr(os, "fork"):
        sys.exit(command())
    ours, theirs = socket.socketpair()
    if (child := os.fork()) == 0:
        ours.close()
        _as_child(command, theirs)
    theirs.close()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: os.kill(child, number))
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with contextlib.suppress(BlockingIOError):
        if told := ours.recv(1, socket.MSG_DONTWAIT):
            os._exit(told[0])
    how = f"by the signal {signal.Signals(-code).name}" if code < 0 else f"with the status {code}"
    with contextlib.suppress(OSError):
        os.write(2, f"Error: the process was ended {how}, before it had a result.\n".encode())
    os._exit(FAILURE)


def _as_child(command: Callable[[], int], parent: socket.socket) -> NoReturn:
    interrupted, own = -1.0, os.getpid()

    def interrupt(number: int, frame: FrameType | None) -> None:
        """Ctrl-C comes twice: from the terminal, and through the parent."""
        nonlocal interrupted
        if time.monotonic() > interrupted + 0.5:
            interrupted = time.monotonic()
            raise KeyboardInterrupt

    def end_with_parent() -> None:
        with contextlib.suppress(OSError):
            parent.recv(1)
        os.kill(own, signal.SIGKILL)

    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, interrupt)
    threading.Thread(target=end_with_parent, daemon=True).start()
    status = command()
    if os.getpid() == own:  # A fork in the user's code may return through here.
        parent.send(bytes([status]))
    sys.exit(status)
