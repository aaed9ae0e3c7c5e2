"""How often `dpaudit check` accuses correct trainers, each with several seeds.

At the default level of 0.1% no affordable study could see an excess, so this one also counts the
checks whose p-value is at most 20%. A valid check has at most that share of them.
"""

import argparse
import sys
from pathlib import Path

import dpaudit

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import trainers

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--runs", type=int, default=16)
    options = parser.parse_args()
    claim = {
        "records": 1000,
        "noise_multiplier": trainers.NOISE,
        "sample_rate": trainers.RATE,
        "steps": trainers.STEPS,
    }
    print("| Trainer | Checks | Violated | p at most 20% | Smallest p |\n|---|---|---|---|---|")
    for number, (name, train) in enumerate(trainers.CORRECT.items()):
        seeds = range(number * options.seeds, (number + 1) * options.seeds)
        results = [
            dpaudit.check(train, seed=s, runs=options.runs, progress=False, **claim) for s in seeds
        ]
        p_values = [result.p_value for result in results]
        accused, low = (
            sum(r.verdict == "violated" for r in results),
            sum(p <= 0.2 for p in p_values),
        )
        print(f"| {name} | {len(results)} | {accused} | {low} | {min(p_values):.2g} |", flush=True)
