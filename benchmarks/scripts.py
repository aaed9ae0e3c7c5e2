"""The check of unchanged Opacus scripts: its false alarms, and its cost beside the script's own.

    python benchmarks/scripts.py alarms --seeds 9
    python benchmarks/scripts.py cost

The scripts are those of tests/scripts/. A valid test has at most the share x of its p-values at or
under x, for every x. Each test's own are counted here, before Bonferroni's correction.
"""

import argparse
import collections
import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from dpaudit.checks.scripts.evidence import WEIGHTS

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from routes import SCRIPTS, check_script

CORRECT = [
    ("training", "adam dropout evaluate"),
    ("training", "ghost sequences pieces"),
    ("training", "per-layer pieces"),
    ("training", "ghost one-layer subclass"),
    ("training", "tokens truncate"),
    ("training", "by-hand move"),
    ("training", "noise-schedule clip-schedule"),
    ("training", "public"),
    ("training", "records=100 batch=1"),
    ("training", "rounds=2 disjoint batch=15 epochs=1"),
    ("lightning_module", ""),
    ("hugging_face", ""),
]
LEVELS = (0.01, 0.05, 0.2, 0.5)


def alarms(seeds):
    import lightning  # noqa: F401 (Imported once here, and not in every forked run.)
    import peft  # noqa: F401

    verdicts, p_values = collections.Counter(), collections.defaultdict(list)
    for number, (script, switches) in enumerate(CORRECT):
        for seed in range(number * seeds, (number + 1) * seeds):
            own = str(seed) if script == "hugging_face" else switches  # Its Trainer sets a seed.
            result = check_script(script, own, seed=seed, false_alarm=0.001)
            verdicts[result.verdict] += 1
            p_values["all, corrected"].append(result.p_value)
            for probe in result.probes:
                censored = probe.p_value == 1
                p_values[probe.name].append(1 if censored else probe.p_value * WEIGHTS[probe.name])
    print(dict(verdicts), "\n\n| Test |", " | ".join(f"p <= {x}" for x in LEVELS), "| Least |")
    for name, values in p_values.items():
        top = WEIGHTS.get(name, 1)  # A corrected p-value of 1 says only that its own is above this.
        counts = [int((np.array(values) <= x).sum()) if x <= top else "-" for x in LEVELS]
        print("|", name, "|", " | ".join(map(str, counts)), f"| {min(values):.2g} |")


def seconds(*words):
    began = time.monotonic()
    subprocess.run([sys.executable, *words], check=True, capture_output=True)
    return time.monotonic() - began


def cost():
    print("| Script | Alone | Checked |\n|---|---|---|")
    for script, switches in [
        ("training", ""),
        ("training", "epochs=100"),
        ("training", "ghost sequences epochs=30"),
        ("training", "records=60000 batch=600 epochs=20"),
        *CORRECT[-2:],
    ]:
        path, words = f"{SCRIPTS / script}.py", switches.split()
        alone, checked = (
            seconds(path, *words),
            seconds("-m", "dpaudit", "check", path, "--", *words),
        )
        print(f"| {script} {switches} | {alone:.0f} s | {checked:.0f} s |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["alarms", "cost"])
    parser.add_argument("--seeds", type=int, default=9)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        alarms(options.seeds) if options.study == "alarms" else cost()
