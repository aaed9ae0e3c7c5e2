"""How the whole `dpaudit run` command grows with its job, and shrinks with its workers.

Times include starting up, preparing the adversary and writing the report. Memory is the peak, over
all the command's processes, of their resident sets.
"""

import contextlib
import subprocess
import sys
import tempfile
import time

import psutil

# Each job's settings, and the sizes that are multiplied by ten in turn.
JOBS = {
    "The default audit": ((), {"models": 1000, "task.records": 140, "mechanism.steps": 250}),
    "Noisy-ZOGD": (
        ("mechanism.name=noisy-zogd", "mechanism.smoothing=0.01", "mechanism.learning_rate=0.1"),
        {"models": 128, "task.records": 140, "mechanism.steps": 50},
    ),
    "DP-SGD on a transformer": (
        (
            "task.data=python-docs",
            "task.model=transformer",
            "task.hidden=[16]",
            "mechanism.batch_size=8",
            "adversary.name=random-dimension",
        ),
        {"models": 20, "task.records": 100, "mechanism.steps": 10},
    ),
}


def importing_torch():
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    return time.perf_counter() - began


def measure(workers, *settings):
    with tempfile.TemporaryDirectory() as out:
        words = [
            "run",
            *(f"--set={one}" for one in settings),
            f"--workers={workers}",
            f"--out={out}",
        ]
        began, peak = time.perf_counter(), 0
        process = psutil.Popen(
            [sys.executable, "-m", "dpaudit", *words],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.1)
        assert process.returncode in (0, 3), f"dpaudit {' '.join(words)} failed"
        return time.perf_counter() - began, peak / 1e9


if __name__ == "__main__":
    pairs = [(importing_torch(), measure(1, "models=20")[0]) for _ in range(5)]
    torch, fixed = map(min, zip(*pairs, strict=True))
    print(f"20 models take {fixed:.1f} s, or {fixed / torch:.1f} imports of torch.\n")
    print("| Job | As it is | 10x the models | 10x the records | 10x the steps |")
    print("|---" * 5 + "|")
    for name, (settings, sizes) in JOBS.items():
        cells = []
        for grown in (None, *sizes):
            sized = [f"{key}={size * (10 if key == grown else 1)}" for key, size in sizes.items()]
            cells.append("{:.0f} s, {:.2f} GB".format(*measure(1, *settings, *sized)))
        print("", name, *cells, "", sep=" | ", flush=True)
    for workers in (1, 2):
        print(
            "The default audit on {} workers: {:.1f} s, {:.2f} GB.".format(
                workers, *measure(workers)
            )
        )
