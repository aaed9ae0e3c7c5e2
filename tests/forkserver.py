"""Small processes that import the libraries once, and fork for each command or run of a script.

A new interpreter takes seconds to import torch, and a fork of pytest's own large process is slow.
Under pytest, what they take from the system's generator is seeded by the test's name.
"""

import atexit
import collections
import contextlib
import functools
import gc
import importlib
import os
import pickle
import random
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

_COMMANDS = ("run", "check", "estimate", "checkpoint", "membership", "account", "statement")
_FOR_COMMANDS = (
    *(f"dpaudit.api.{name}" for name in _COMMANDS),
    *("dpaudit.cli.commands", "dpaudit.game.audit", "dpaudit.reports.plots", "dp_accounting"),
    *("pandas", "sklearn.datasets", "matplotlib.backends.backend_pdf"),
)

_ENTROPY = random.Random()


class Server:
    """It serves the runs of scripts that import what `script` does, or with none, commands."""

    def __init__(self, script=None, **environment):
        self.environment = (
            environment | {"PYTHONHASHSEED": "0", "PYTHONSAFEPATH": "1"} if script else {}
        )
        self.process = subprocess.Popen(
            [sys.executable, "-P", __file__, *[str(script)] * bool(script)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | self.environment,
        )
        self.checks = collections.Counter()
        atexit.register(self.close)

    def ask(self, request):
        pickle.dump((Path.cwd(), dict(os.environ) | self.environment, request), self.process.stdin)
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)

    def for_runs(self, script, scratch):
        """A stand-in for `dpaudit.tracing.launcher.server`."""
        self.ask(None)
        seed = self.next_seed()
        return contextlib.nullcontext(lambda spec: self.ask((spec, seed)))

    def next_seed(self):
        test = os.environ.get("PYTEST_CURRENT_TEST")
        self.checks[test] += 1
        return test and f"{os.environ.get('TEST_SEED', 0)} {test} {self.checks[test]}"

    def close(self):
        self.process.stdin.close()
        self.process.wait()


shared = functools.cache(Server)


def use_plain_fonts():
    """Embedding TrueType takes half of a figure's time. The manual's commands still do it."""
    from dpaudit.reports import canvas

    canvas._STYLE["pdf.fonttype"] = 3


def command(words):
    """What `subprocess.run` gives for `dpaudit WORDS...`, with its output as text."""
    with tempfile.TemporaryDirectory() as name:
        streams = [Path(name, stream) for stream in ("out", "err")]
        status = shared().ask((words, streams, shared().next_seed()))
        return subprocess.CompletedProcess(words, status, *map(Path.read_text, streams))


def _run_command(words, streams, seed):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    for number, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    sys.argv[1:], sys.path[:0] = words, [os.getcwd()]
    random._urandom = random.Random(seed).randbytes
    runpy.run_module("dpaudit", run_name="__main__")


def _run_script(request):
    """With no request, a check is beginning, so the last one's runs may be forgotten."""
    from dpaudit.tracing.watch import server

    if request is None:
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        return None
    spec, seed = request
    _ENTROPY.seed(seed and f"{seed} {spec.name}")
    return server.fork(spec)


def _hold_entropy():
    """Take the system's randomness from `_ENTROPY`. Each fork gets a stream of its own."""
    os.urandom = random._urandom = _ENTROPY.randbytes
    os.register_at_fork(
        after_in_parent=lambda: _ENTROPY.randbytes(8),
        after_in_child=lambda: _ENTROPY.seed(_ENTROPY.randbytes(8)),
    )


def _serve(script=None):
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    if script:
        from dpaudit.tracing.watch import server

        assert server.preloaded(Path(script))
        _hold_entropy()
    else:
        gc.disable()
        for name in _FOR_COMMANDS:
            importlib.import_module(name)
        use_plain_fonts()
        gc.freeze()
        gc.enable()
    imported = dict(os.environ)
    while requests.peek(1):
        folder, environment, request = pickle.load(requests)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(imported | environment)
        pickle.dump(_run_script(request) if script else _run_command(*request), answers)
        answers.flush()
    os._exit(0)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
