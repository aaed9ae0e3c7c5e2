"""The process that starts a script's runs. It imports the libraries once, and forks for each run.

Its input is one spec's file on each line, and its output the process id of that run. When its
input ends, it ends the runs and removes their scratch folder, which holds private sums.
"""

import ast
import atexit
import contextlib
import gc
import importlib
import importlib.util
import os
import pickle
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from dpaudit.execution import isolation
from dpaudit.tracing.ledger import RunSpec

_SETTING = r"os\.environ(\['\w+'\] = '[^']*'|\.setdefault\('\w+', '[^']*'\))"


def serve(script: Path, scratch: Path) -> None:
    answers, environment = os.fdopen(os.dup(1), "w"), dict(os.environ)
    os.dup2(2, 1)
    os.environ.update(isolation.QUIET_LOGGERS)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        can_fork = preloaded(script)
        for line in sys.stdin:
            spec = pickle.loads((file := Path(line.rstrip("\n"))).read_bytes())
            if can_fork and not spec.real:
                child = fork(spec)
            else:
                words = [sys.executable, "-m", __spec__.name, str(file)]
                child = subprocess.Popen(words, stdin=subprocess.DEVNULL, env=environment).pid
            print(child, file=answers, flush=True)
    finally:
        runs = psutil.Process().children(recursive=True)
        for run in runs:
            with contextlib.suppress(psutil.Error):
                run.kill()
        psutil.wait_procs(runs, 5)
        isolation.remove(scratch)


def fork(spec: RunSpec) -> int:
    """Start a run. What every run would work out alike is done first, and once."""
    from dpaudit.tracing.watch import rewriting, state

    state.index_modules()
    with contextlib.suppress(Exception):  # The run itself will meet any error, and report it.
        rewriting.compiled(spec.script.read_bytes(), str(spec.script))
    sys.stdout.flush()
    sys.stderr.flush()
    if child := os.fork():
        return child
    try:
        atexit._clear()
        run(spec)
    finally:
        os._exit(0)


def run(spec: RunSpec) -> None:
    """Only a watched run prints. The others' output is kept, to be compared."""
    from dpaudit.tracing.watch import run

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    for stream, name in ((1, "out"), (2, "err")):
        quiet = spec.name != "watch" and os.open(spec.file(name), os.O_WRONLY | os.O_CREAT)
        os.dup2(quiet or 2, stream)
    sys.stdout, sys.stderr = (open(stream, "w", 1, closefd=False) for stream in (1, 2))  # noqa: SIM115
    run.main(spec)


def preloaded(script: Path) -> bool:
    """Import what every run needs, and return whether a fork of this process can use it."""
    if sys.platform != "linux":
        return False
    gc.disable()
    import torch

    if torch.accelerator.current_accelerator() and (
        not torch.version.cuda or torch.cuda.device_count()
    ):
        return False  # A library may start the GPU's driver as it is imported.
    from dpaudit.tracing.watch import opacus, rewriting

    rewriting.install()
    for name in ("dpaudit.tracing.watch.run", "torch._dynamo", *opacus.MODULES):
        importlib.import_module(name)
    with contextlib.suppress(Exception):  # The run itself will meet any error, and report it.
        for node in ast.parse(script.read_bytes()).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = (
                    [node.module or ""]
                    if isinstance(node, ast.ImportFrom)
                    else [one.name for one in node.names]
                )
                if all(_is_installed(name.partition(".")[0], script) for name in names):
                    exec(compile(ast.Module([node], []), script, "exec"), {})
            elif re.fullmatch(_SETTING, ast.unparse(node)):
                exec(compile(ast.Module([node], []), script, "exec"), {"os": os})
            elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
                break  # It may set what a later import reads.
    gc.freeze()
    gc.enable()
    return not getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None)  # Its threads.


def _is_installed(name: str, script: Path) -> bool:
    spec = importlib.util.find_spec(name)
    is_own = (script.parent / name).exists() or (script.parent / f"{name}.py").exists()
    return not is_own and spec is not None and "-packages" in (spec.origin or "")


if __name__ == "__main__":
    if sys.argv[2:]:
        serve(Path(sys.argv[1]), Path(sys.argv[2]))
        os._exit(0)
    run(pickle.loads(Path(sys.argv[1]).read_bytes()))
