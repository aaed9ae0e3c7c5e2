"""False alarms of the black-box check: `python benchmarks/black_box.py [CHECKS]`.

Each mechanism is exactly as private as it claims, which is the hardest case for the test. The
level is 5%, so that a fault in it would show. A bound is wrong if it is above the true epsilon.
"""

import collections
import sys

import numpy as np

import dpaudit

rng = np.random.default_rng()
VALUES = np.linspace(0, 1, 40)


def total(values):
    return values.clip(0, 1).sum() + rng.laplace(0, 1)


def histogram(values):
    above = int((values > 0.5).sum())
    noise = rng.geometric(1 - np.exp(-1), (2, 2))
    return np.array([above, len(values) - above]) + noise[0] - noise[1]


def response(bit):
    return "yes" if bit == (rng.random() < 1 / (1 + np.exp(-1))) else "no"


def two_counts(counts):
    return {"first": counts[0] + rng.laplace(0, 2), "second": counts[1] + rng.laplace(0, 2)}


CASES = {
    total: {"data": VALUES, "runs": 60_000},
    histogram: {"data": VALUES, "runs": 60_000},
    response: {"neighbours": [(False, True)], "runs": 20_000},
    two_counts: {"neighbours": [((0, 0), (1, 1)), ((0, 1), (1, 0))], "runs": 20_000},
}

if __name__ == "__main__":
    each = int(sys.argv[1] if sys.argv[1:] else 200) // len(CASES)
    print("| Mechanism | Checks | Violated | Consistent | Bound above 1 | Mean bound |")
    print("|---|---|---|---|---|---|")
    for function, given in CASES.items():
        claim = {"epsilon": 1, "delta": 0, "false_alarm": 0.05, "workers": 1, "progress": False}
        results = [dpaudit.check(function, seed=seed, **claim, **given) for seed in range(each)]
        verdicts = collections.Counter(result.verdict for result in results)
        bounds = np.array([result.epsilon_lower for result in results])
        cells = each, verdicts["violated"], verdicts["consistent"], (bounds > 1).sum()
        print("", function.__name__, *cells, f"{bounds.mean():.3f}", "", sep=" | ", flush=True)
