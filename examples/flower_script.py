"""Federated averaging with Flower's server-side clipping, in one process. A user is the unit:

dpaudit check examples/flower_script.py --noise-multiplier 4 --sample-rate 1 --steps 10

With `-- --weighted`, each client reports its real number of examples. Flower then weights the mean
by those, while its noise is set for equal weights, and the verdict is `violated`.
"""

import argparse
import logging

import numpy as np
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg
from sklearn.datasets import load_digits

import dpaudit

NOISE, ROUNDS, CLIP, CLIENTS = 4.0, 10, 0.1, 30
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--weighted", action="store_true")
is_weighted = parser.parse_args().weighted
logging.getLogger("flwr").setLevel(logging.ERROR)


def fit(weights, x, y):
    """One client's round of softmax regression."""
    for _ in range(3):
        odds = np.exp(x @ weights - (x @ weights).max(1, keepdims=True))
        errors = odds / odds.sum(1, keepdims=True) - np.eye(10)[y]
        weights = weights - 0.5 * x.T @ errors / len(y)
    examples = len(y) if is_weighted else 1
    return FitRes(Status(Code.OK, ""), ndarrays_to_parameters([weights]), examples, {})


images, digits = load_digits(return_X_y=True)
users = np.minimum(np.arange(len(digits)) // 50, CLIENTS - 1)  # The last has seven times as many.
x, y = dpaudit.private(images / 16, digits, unit=users)
strategy = DifferentialPrivacyServerSideFixedClipping(FedAvg(), NOISE, CLIP, CLIENTS)
model = [np.zeros((64, 10))]
for number in range(ROUNDS):
    strategy.current_round_params = model
    results = [(None, fit(model[0], x[users == c], y[users == c])) for c in np.unique(users)]
    model = parameters_to_ndarrays(strategy.aggregate_fit(number + 1, results, [])[0])
np.save("weights.npy", model[0])
