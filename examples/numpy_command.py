"""A hand-written DP-SGD loop in NumPy, checked as a program. One in any language works alike:

    dpaudit check --records 1000 --noise-multiplier 0.8 --sample-rate 0.01 --steps 100 \
        --command 'python examples/numpy_command.py {parameters} {records} {weights} {seed}'
"""

import sys

import numpy as np

NOISE, RATE, STEPS, CLIP, LEARNING_RATE = 0.8, 0.01, 100, 1.0, 0.05


def train(parameters, gradients, records, rng):
    """`gradients(parameters, rows)` gives each of those records' gradient, by parameter."""
    for _ in range(STEPS):
        each = gradients(parameters, np.flatnonzero(rng.random(records) < RATE))
        squares = sum(np.square(g).sum(tuple(range(1, g.ndim))) for g in each.values())
        factors = CLIP / np.maximum(np.sqrt(squares), CLIP)
        for name, g in each.items():
            total = np.tensordot(factors, g, 1) + rng.normal(0, NOISE * CLIP, g.shape[1:])
            parameters[name] = parameters[name] - LEARNING_RATE * total
    return parameters


# All that the check needs: read two files, take each record as its own gradient, write a third.


def main(parameters_file, records_file, weights_file, seed=None):
    parameters, records = dict(np.load(parameters_file)), dict(np.load(records_file))

    def gradients(parameters, rows):
        return {name: values[rows] for name, values in records.items()}

    count, rng = len(next(iter(records.values()))), np.random.default_rng(seed and int(seed))
    np.savez(weights_file, **train(parameters, gradients, count, rng))


if __name__ == "__main__":
    main(*sys.argv[1:])
