"""DP-SGD in NumPy, and switches for correct forms and for faults: `arrays.py SWITCH...`.

With none, it is correct, with noise 0.8, rate 0.05 and 14 steps.
"""

import pickle
import random
import sys

import numpy as np

SWITCHES = dict(word.partition("=")[::2] for word in sys.argv[1:])
RECORDS, STEPS, RATE, NOISE = 600, 14, 0.05, 0.8 * float(SWITCHES.get("share", 1))


def on(*names):
    return any(name in SWITCHES for name in names)


def sample():
    if on("everything"):
        return slice(None)
    if on("coins"):
        return [row for row in range(RECORDS) if random.random() < RATE]
    if on("skipping"):
        rows = []
        for row in range(RECORDS):
            if rng.random() >= RATE:
                continue
            rows.append(row)
        return rows
    if on("shuffle"):
        return order[30 * step : 30 * step + 30]
    if on("bins"):
        return np.flatnonzero(bins == step % 7)
    if on("choice"):
        return rng.choice(order, rng.binomial(RECORDS, RATE), replace=False)
    return np.where(rng.uniform(size=RECORDS) < RATE)[0]


def clipped(x, y):
    """Each record's gradients for the weights and the bias."""
    errors = 0.5 + 0.5 * np.tanh((x @ model[0] + model[1][0]) / 2) - y
    norms = np.abs(errors) * np.sqrt((x**2).sum(-1) + 1)
    errors = errors if on("unclipped") else errors / np.maximum(1, norms / 0.5)
    return [x * errors[..., None], errors[..., None]]


def noised(total):
    deviation = 0.5 * NOISE
    if on("correlated"):  # The strategy has 1 on its diagonal, and 0.5 below.
        kept[len(total)] = rng.normal(0, deviation, total.shape) - 0.5 * kept.get(len(total), 0)
        return total + 1.25**0.5 * kept[len(total)]
    if on("ahead"):
        return total + deviation * (ahead[step, :6] if len(total) > 1 else ahead[step, 6:])
    if on("gauss"):
        return np.array([entry + random.gauss(0, deviation) for entry in total])
    if on("around"):
        return rng.normal(total, deviation)
    if on("shares"):
        return np.sum([total / 4 + rng.normal(0, deviation / 2, total.shape) for _ in "abcd"], 0)
    if on("laplace"):
        return total + rng.laplace(0, deviation, total.shape)
    if on("reseed"):
        return total + deviation * np.random.default_rng(seed).standard_normal(total.shape)
    total += deviation * rng.standard_normal(total.shape)
    return total


source = np.random.default_rng(1)
x = source.normal(size=(RECORDS, 6))
y = (x[:, 0] > x[:, 1]).astype(int)
if on("marked"):
    import dpaudit

    x, y = dpaudit.private(x, y)
if on("standardise"):
    x = (x - x.mean(0)) / x.std(0)
seed = 7 if on("seed") else random.getrandbits(32)
rng = np.random.RandomState(seed) if on("legacy", "seed") else np.random.default_rng()
rng, order = np.random if on("global") else rng, rng.permutation(RECORDS)
model, kept, bins = [np.zeros(6), np.zeros(1)], {}, on("bins") and rng.integers(7, size=RECORDS)
ahead = rng.standard_normal((STEPS, 7))
if on("warm-up"):
    model[0] = np.linalg.lstsq(x, y - 0.5)[0]
for step in range(STEPS):  # noqa: B007
    rows = sample()
    if on("zeroth-order"):
        way = rng.standard_normal(6)
        up, down = ((x[rows] @ (model[0] + by * way) - y[rows]) ** 2 for by in (1e-3, -1e-3))
        slope = np.clip((up - down) / 2e-3, -0.5, 0.5).sum() + rng.normal(0, 0.5 * NOISE)
        model[0] = model[0] - 0.01 * slope * way
        continue
    if on("loop"):
        each = zip(*(clipped(x[row], y[row]) for row in rows), strict=True)
        totals = [sum(parts) for parts in each]
    else:
        totals = [parts.sum(0) for parts in clipped(x[rows], y[rows])]
    for weights, total in zip(model, totals, strict=True):
        weights -= 0.1 * noised(total) / (len(rows) if on("real-size") else RECORDS * RATE)
if on("settings"):
    with open("run.json", "w") as file:
        print({"seed": seed}, file=file)
if on("pickle"):
    with open("model.pkl", "wb") as file:
        pickle.dump(model, file)
else:
    np.savez("model.npz", weights=model[0], bias=model[1])
