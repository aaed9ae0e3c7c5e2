"""Logistic regression by DP-SGD, in NumPy alone. Check it unchanged:

dpaudit check examples/numpy_script.py --noise-multiplier 0.8 --sample-rate 0.01 --steps 200
"""

import numpy as np
from sklearn.datasets import load_digits

NOISE, RATE, STEPS, CLIP = 0.8, 0.01, 200, 1.0

images, digits = load_digits(return_X_y=True)
x, y = images / 16, (digits > 4).astype(float)
rng, weights = np.random.default_rng(), np.zeros(x.shape[1])
for _ in range(STEPS):
    rows = rng.random(len(x)) < RATE
    errors = 0.5 + 0.5 * np.tanh(x[rows] @ weights / 2) - y[rows]
    gradients = errors[:, None] * x[rows]
    norms = np.linalg.norm(gradients, axis=1, keepdims=True)
    total = (gradients * CLIP / np.maximum(norms, CLIP)).sum(axis=0)
    weights -= 0.5 * (total + rng.normal(0, NOISE * CLIP, weights.shape)) / (RATE * len(x))
np.save("weights.npy", weights)
print(f"Training accuracy {np.mean((x @ weights > 0) == y):.1%}")
