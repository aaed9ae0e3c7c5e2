"""`epsilon_attainable` against the mean bound of the best attack, simulated in full.

The attack is the likelihood ratio of a Poisson-sampled Gaussian mechanism's whole transcript.
"""

import numpy as np

import dpaudit
from dpaudit.estimators.ranks import Ranking
from dpaudit.estimators.samples import IndependentRuns

# The noise multiplier, the sampling rate, the steps, and the scores a side.
CASES = [
    (4.0, 1.0, 1, 1000),
    (1.0, 1.0, 1, 100),
    (1.0, 1.0, 1, 2500),
    (0.4, 1.0, 1, 1000),
    (1.0, 0.1, 100, 1000),
    (0.8, 0.01, 300, 1000),
    (0.6, 0.01, 100, 1000),
    (0.6, 0.01, 100, 20_000),
]


def best_scores(rng, noise, rate, steps, size):
    """The log-likelihood ratios of `size` members, and of as many non-members."""
    sums = rng.normal(0, noise, (2, size, steps))
    sums[0] += rng.random((size, steps)) < rate
    return np.log(1 - rate + rate * np.exp((sums - 0.5) / noise**2)).sum(2)


def compare(noise, rate, steps, size, trials):
    """The estimate, the simulated mean, and that mean's standard error."""
    rng, claim = np.random.default_rng(0), {"sample_rate": rate, "steps": steps}
    draws = (best_scores(rng, noise, rate, steps, size) for _ in range(trials + 1))
    result = dpaudit.estimate(*next(draws), noise_multiplier=noise, **claim)
    bounds = [IndependentRuns(Ranking.of(*draw)).epsilon_lower(1e-5, 0.05) for draw in draws]
    return result.epsilon_attainable, np.mean(bounds), np.std(bounds) / np.sqrt(trials)


if __name__ == "__main__":
    print("| Noise, rate, steps | Scores a side | Estimate | Simulated mean | Ratio |")
    print("|---" * 5 + "|")
    for *claim, size in CASES:
        estimate, mean, error = compare(*claim, size, 600 if size < 10_000 else 150)
        cells = f"{estimate:.3f} | {mean:.3f} ± {error:.3f} | {estimate / mean:.2f}"
        print(f"| {', '.join(f'{n:g}' for n in claim)} | {size:,} | {cells} |", flush=True)
