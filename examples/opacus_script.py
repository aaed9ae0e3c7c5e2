"""An ordinary Opacus script, with nothing in it for dpaudit. Audit it as it is:

    dpaudit check examples/opacus_script.py -- --epochs 3

Its `train` function can be checked by itself too, on crafted models:

    dpaudit check examples/opacus_script.py:train --records 1000 \
        --noise-multiplier 1.2 --sample-rate 0.1 --steps 50
"""

import argparse
import warnings

import torch
from opacus import PrivacyEngine
from opacus.utils.batch_memory_manager import BatchMemoryManager
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def train(model, dataset, epochs=5, mode="hooks", physical_batch=128):
    warnings.simplefilter("ignore")  # Opacus repeats its notices in every run.
    model, optimizer, *wrapped_loss, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.5),
        data_loader=DataLoader(dataset, batch_size=100),
        noise_multiplier=1.2,
        max_grad_norm=1.0,
        grad_sample_mode=mode,
    )
    loss = wrapped_loss[0] if mode == "ghost" else nn.CrossEntropyLoss()
    for _ in range(epochs):
        with BatchMemoryManager(
            data_loader=loader, max_physical_batch_size=physical_batch, optimizer=optimizer
        ) as batches:
            for x, y in batches:
                optimizer.zero_grad()
                loss(model(x), y).backward()
                optimizer.step()
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--mode", choices=["hooks", "ghost"], default="hooks")
    parser.add_argument("--physical-batch", type=int, default=128)
    options = parser.parse_args()
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    network = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    train(network, TensorDataset(images, labels), **vars(options))
    print(f"Training accuracy {(network(images).argmax(1) == labels).float().mean():.1%}")
