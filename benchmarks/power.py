"""How often training with just the printed `detectable_noise_ratio` of its noise is violated.

For each route, the ratio is the mean that five audits of correct training print. It should then be
caught about four times in five. Every audit really trains, on the small models of tests/routes.py.
"""

import argparse
import sys
import warnings
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from routes import ROUTES

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("routes", nargs="*", metavar="ROUTE", help=" | ".join(ROUTES))
    parser.add_argument("--audits", type=int, default=50)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(f"| Route | Printed ratio | Violated there, of {options.audits} |\n|---|---|---|")
    for name in options.routes or ROUTES:
        route = ROUTES[name]
        ratio = float(np.mean([route(1, seed).detectable_noise_ratio for seed in range(5)]))
        seeds = range(5, 5 + options.audits) if ratio else ()
        caught = sum(route(ratio, seed).verdict == "violated" for seed in seeds)
        print(f"| {name} | {ratio:.1%} | {caught if ratio else '-'} |", flush=True)
