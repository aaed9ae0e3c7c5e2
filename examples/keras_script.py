"""DP-SGD in Keras 3 on JAX, through jax-privacy. Check it unchanged:

dpaudit check examples/keras_script.py --noise-multiplier 0.8 --sample-rate 0.02 --steps 50
"""

import os

os.environ["KERAS_BACKEND"] = "jax"

import argparse
import secrets

import keras
from jax_privacy import keras_api
from sklearn.datasets import load_digits

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--noise", type=float, default=0.8)
parser.add_argument("--steps", type=int, default=50)
options = parser.parse_args()

images, digits = load_digits(return_X_y=True)
x, y = images[:1500] / 16, digits[:1500]
layers = [keras.Input([64]), keras.layers.Dense(16, "relu"), keras.layers.Dense(10, "softmax")]
settings = keras_api.DPKerasConfig(
    epsilon=10.0,
    delta=1e-5,
    clipping_norm=1.0,
    batch_size=30,
    gradient_accumulation_steps=1,
    train_steps=options.steps,
    train_size=len(x),
    noise_multiplier=options.noise,
    seed=secrets.randbits(32),
    poisson_sampling_in_fit=True,  # Without this it shuffles, which its accountant does not cover.
)
model = keras_api.make_private(keras.Sequential(layers), settings)
model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
model.fit(x, y, batch_size=30, steps_per_epoch=options.steps, verbose=0)
model.save_weights("model.weights.h5")
