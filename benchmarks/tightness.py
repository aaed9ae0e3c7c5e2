"""How much of the accountant's epsilon each adversary recovers, over several seeds.

Every audit trains 5,000 models at epsilon 4, with the canary in each of 250 steps.
"""

import argparse
import statistics
import tempfile

import dpaudit

TASKS = {
    "digits, 64-32-10": {},
    "randhie, 9-6-2": {"task.data": "randhie", "task.hidden": [6], "mechanism.batch_size": 400},
    "randhie, 9-32-2": {"task.data": "randhie"},
}
VARIANTS = {
    f"{simulation}, {ranking}": {"adversary.simulation": simulation, "adversary.ranking": ranking}
    for simulation in ("noisy", "noiseless")
    for ranking in ("per-step", "final")
}


def audit(settings):
    with tempfile.TemporaryDirectory() as out:
        size = {"models": 5000, "mechanism.epsilon": 4.0}
        return dpaudit.run(size, settings, out=out, progress=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--variants", action="store_true", help="compare the four simulations")
    arguments = parser.parse_args()
    cases = TASKS
    if arguments.variants:
        cases = {name: TASKS["randhie, 9-6-2"] | variant for name, variant in VARIANTS.items()}
    print("| Case | `epsilon_gaussian` over `epsilon_upper` | Range | `epsilon_lower` |")
    print("|---|---|---|---|")
    for name, settings in cases.items():
        results = [audit(settings | {"seed": seed}) for seed in range(arguments.seeds)]
        shares = [result.epsilon_gaussian / result.epsilon_upper for result in results]
        lower = statistics.mean(result.epsilon_lower for result in results)
        spread = f"{min(shares):.0%} to {max(shares):.0%}"
        print(f"| {name} | {statistics.mean(shares):.1%} | {spread} | {lower:.2f} |", flush=True)


if __name__ == "__main__":
    main()
