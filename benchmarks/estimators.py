"""dpaudit's bounds beside Clopper-Pearson on the same scores, and the cost of a large file.

The scores are N(1, 1) against N(0, 1), whose true epsilon is 4.377.
"""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import pandas as pd

import dpaudit


def timed(*command):
    began = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    return time.perf_counter() - began, usage.ru_maxrss / 2**20


def write(path, size):
    rng = np.random.default_rng(0)
    member = rng.integers(2, size=size)
    pd.DataFrame({"score": (rng.normal(size=size) + member).round(6), "member": member}).to_csv(
        path, index=False
    )


if __name__ == "__main__" and sys.argv[1:]:
    write(sys.argv[1], int(sys.argv[2]))  # Apart, so that its memory is not counted as ours.
elif __name__ == "__main__":
    rng = np.random.default_rng(0)
    print("| Scores a side | Trials | Clopper-Pearson | `epsilon_lower` | `epsilon_gaussian` |")
    print("|---" * 5 + "|")
    for size, trials in ((500, 1000), (2500, 300), (50_000, 100)):
        results = (dpaudit.estimate(*rng.normal([[1], [0]], size=(2, size))) for _ in range(trials))
        means = np.mean(
            [[r.epsilon_clopper_pearson, r.epsilon_lower, r.epsilon_gaussian] for r in results],
            axis=0,
        )
        print(
            f"| {size:,} | {trials:,} | {' | '.join(f'{mean:.2f}' for mean in means)} |", flush=True
        )
    print("\n| Rows of CSV | `pandas.read_csv` (s) | `dpaudit estimate` (s) | Ratio | Peak (GiB) |")
    print("|---" * 5 + "|")
    for size in (10**6, 10**7):
        with tempfile.NamedTemporaryFile(suffix=".csv") as file:
            timed(sys.executable, __file__, file.name, str(size))
            peer, _ = timed(sys.executable, "-c", f"import pandas; pandas.read_csv({file.name!r})")
            ours, memory = timed(sys.executable, "-m", "dpaudit", "estimate", file.name)
        print(f"| {size:,} | {peer:.1f} | {ours:.1f} | {ours / peer:.1f}x | {memory:.2f} |")
