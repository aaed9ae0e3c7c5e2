"""How the whole `dpaudit run` command grows with its models and shrinks with its workers.

Times include starting up, preparing the adversary and writing the report. Memory is the peak, over
all the command's processes, of their resident sets.
"""

import contextlib
import subprocess
import sys
import tempfile
import time

import psutil


def importing_torch():
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    return time.perf_counter() - began


def measure(models, workers):
    with tempfile.TemporaryDirectory() as out:
        words = ["run", "--set", f"models={models}", "--workers", str(workers), "--out", out]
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
    pairs = [(importing_torch(), measure(20, 1)[0]) for _ in range(5)]
    torch, fixed = map(min, zip(*pairs, strict=True))
    print(f"20 models take {fixed:.1f} s, or {fixed / torch:.1f} imports of torch.\n")
    print("| Models | Workers | Seconds | Memory (GB) |\n|---|---|---|---|")
    times = {}
    for case in ((2000, 1), (2000, 2), (20000, 1), (20000, 2)):
        times[case], memory = measure(*case)
        print(f"| {case[0]:,} | {case[1]} | {times[case]:.1f} | {memory:.2f} |", flush=True)
    growth = (times[20000, 1] - fixed) / (times[2000, 1] - fixed)
    print(f"\nTwo workers are {times[20000, 1] / times[20000, 2]:.2f}x one.")
    print(f"Beyond the time of 20 models, ten times the models take {growth:.1f}x as long.")
