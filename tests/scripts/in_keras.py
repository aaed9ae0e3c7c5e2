"""DP-SGD in Keras 3: `in_keras.py SWITCH...`, on the back end that the environment names.

With none, it is correct, with noise 0.8, rate 0.05 and 14 steps.
"""

import secrets
import sys

import keras
import numpy as np

SWITCHES = dict(word.partition("=")[::2] for word in sys.argv[1:])
RECORDS, STEPS, RATE, NOISE = 600, 14, 0.05, 0.8 * float(SWITCHES.get("share", 1))


class Private(keras.Sequential):
    """For the torch back end."""

    def train_step(self, data):
        import torch

        weights = [one.value for one in self.trainable_weights]
        totals = [NOISE * keras.random.normal(one.shape) for one in weights]
        for row, label in zip(*data[:2], strict=True):
            loss = self.compute_loss(y=label[None], y_pred=self(row[None], training=True))
            parts = torch.autograd.grad(loss, weights)
            norm = torch.cat([part.flatten() for part in parts]).norm().clamp(min=1)
            totals = [total + part / norm for total, part in zip(totals, parts, strict=True)]
        with torch.no_grad():
            self.optimizer.apply([total / 30 for total in totals], self.trainable_weights)
        return {}


def batches():
    rng = np.random.default_rng()
    for _ in range(STEPS):
        rows = rng.random(RECORDS) < RATE
        yield x[rows], y[rows]


x = np.random.default_rng(1).normal(size=(RECORDS, 6)).astype(np.float32)
y = (x[:, 0] > x[:, 1]).astype(np.int32)
layers = [keras.Input([6]), keras.layers.Dense(8, "tanh"), keras.layers.Dense(2, "softmax")]
if keras.backend.backend() == "torch":
    model = Private(layers)
    model.compile("adam", "sparse_categorical_crossentropy")
    for batch in batches():
        model.train_on_batch(*batch)
else:
    from jax_privacy import keras_api

    settings = {"batch_size": 30, "train_steps": STEPS, "train_size": RECORDS}
    settings["seed"] = secrets.randbits(32)
    settings |= {"noise_multiplier": NOISE, "poisson_sampling_in_fit": "shuffle" not in SWITCHES}
    settings |= {"epsilon": 20, "delta": 1e-5, "clipping_norm": 1, "gradient_accumulation_steps": 1}
    model = keras_api.make_private(keras.Sequential(layers), keras_api.DPKerasConfig(**settings))
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(x, y, batch_size=30, steps_per_epoch=STEPS, verbose=0)
model.save("model.keras")
