"""Trainings with a gauge, claiming noise 2, rate 0.1, 50 steps: `gauged.py ranks|jax|keras`."""

import pickle
import sys

import numpy as np

import dpaudit

CLAIM = {"noise_multiplier": 2.0, "sample_rate": 0.1, "steps": 50}
x = np.random.default_rng(0).normal(size=(800, 10)).astype(np.float32)
y = (x[:, 0] > 0).astype(np.int64)


def plant(data, model, **options):
    sizes = {"count": 200, "max_weights": 20_000}
    return dpaudit.plant(data, "secret.npz", "gauge", model=model, **sizes, **CLAIM, **options)


def ranks():
    import torch
    from opacus import PrivacyEngine
    from opacus.distributed import DifferentiallyPrivateDistributedDataParallel
    from torch.utils.data import DataLoader, TensorDataset

    torch.distributed.init_process_group("gloo")
    torch.manual_seed(rank := torch.distributed.get_rank())
    network = torch.nn.Sequential(torch.nn.Linear(10, 2))
    data = plant(TensorDataset(torch.from_numpy(x), torch.from_numpy(y)), network)
    model, optimizer, loader = PrivacyEngine().make_private(
        module=DifferentiallyPrivateDistributedDataParallel(network),
        optimizer=torch.optim.SGD(network.parameters(), 0.1),
        data_loader=DataLoader(data, 100),
        noise_multiplier=2.0,
        max_grad_norm=1.0,
    )
    for inputs, labels in (batch for _ in range(5) for batch in loader):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    if rank == 0:
        torch.save(network.state_dict(), "model.pt")
    torch.distributed.destroy_process_group()


def in_jax(noise):
    import jax
    import jax_privacy
    import optax

    def loss(weights, row, label):
        return optax.softmax_cross_entropy_with_integer_labels(row @ weights[0], label)

    planted = plant((x, y), [np.zeros((10, 2), np.float32)], seed=0)
    noising = jax_privacy.noise_addition.gaussian_privatizer(
        stddev=noise, prng_key=jax.random.key(0)
    )
    optimizer = optax.chain(noising, optax.adam(optax.linear_schedule(0.01, 0, 50)))
    summed = jax_privacy.clipped_grad(
        planted.loss(loss), l2_clip_norm=1.0, batch_argnums=(1, 2), keep_batch_dim=False
    )

    @jax.jit
    def step(weights, state, inputs, labels, is_padding):
        updates, state = optimizer.update(
            summed(weights, inputs, labels, is_padding_example=is_padding), state
        )
        return optax.apply_updates(weights, updates), state

    weights, state = planted.parameters, optimizer.init(planted.parameters)
    for rows in jax_privacy.batch_selection.CyclicPoissonSampling(0.1, 50).batch_iterator(1000, 0):
        rows = jax_privacy.batch_selection.pad_to_multiple_of(rows, 150)
        weights, state = step(weights, state, *(one[rows] for one in planted.arrays), rows < 0)
    with open(f"{noise}.pkl", "wb") as file:
        pickle.dump(weights := planted.with_tally(weights), file)
    assert dpaudit.strip(weights)[0].shape == (10, 2)
    return weights


def in_keras(noise):
    import keras
    from jax_privacy import keras_api

    own = keras.Sequential([keras.Input([10]), keras.layers.Dense(2, "softmax")])
    planted, start = plant((x, y), own, seed=0), own.get_weights()[0]
    settings = {"batch_size": 100, "train_steps": 50, "train_size": 1000, "seed": 0}
    settings |= {"noise_multiplier": noise, "poisson_sampling_in_fit": True, "clipping_norm": 1}
    settings |= {"epsilon": 20, "delta": 1e-5, "gradient_accumulation_steps": 1}
    model = keras_api.make_private(planted.model, keras_api.DPKerasConfig(**settings))
    rates = keras.optimizers.schedules.CosineDecay(0.01, 50)
    model.compile(keras.optimizers.Adam(rates), "sparse_categorical_crossentropy")
    model.fit(*planted.arrays, batch_size=100, epochs=5, verbose=0)
    model.save_weights("2.0.weights.h5") if noise == 2 else model.save(f"{noise}.keras")
    assert not np.allclose(own.get_weights()[0], start)
    return model


if sys.argv[1] == "ranks":
    ranks()
else:
    for noise in (2.0, 1.3):
        trained = (in_jax if sys.argv[1] == "jax" else in_keras)(noise)
        print(dpaudit.audit_checkpoint("secret.npz", trained, **CLAIM).verdict)
