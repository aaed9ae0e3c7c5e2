"""Correct DP-SGD with Opacus under more of PyTorch: `generative.py SWITCH...`.

Each has noise 0.8, rate 0.05 and 20 steps.
"""

import random
import sys
import warnings

import torch
from opacus import PrivacyEngine
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

warnings.simplefilter("ignore")
SWITCHES = sys.argv[1:]
PICTURES = torch.rand(400, 1, 4, 4, generator=torch.Generator().manual_seed(0))


class Pictures(Dataset):
    def __len__(self):
        return len(PICTURES)

    def __getitem__(self, row):
        picture = PICTURES[row]
        if "transforms" in SWITCHES:
            picture = picture.flip(-1) if random.random() < 0.5 else picture
            picture = picture + 0.1 * torch.randn_like(picture)
        return picture, row % 2


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(16, 6), nn.Linear(3, 16)

    def forward(self, x):
        mean, spread = self.encoder(x.flatten(1)).chunk(2, 1)
        rebuilt = self.decoder(mean + spread.exp() * torch.randn_like(mean))
        divergence = (mean**2 + (2 * spread).exp() - 2 * spread).sum(1) / 2
        return (rebuilt - x.flatten(1)).square().sum(1) + divergence


def private(model):
    data = Pictures()
    if "marked" in SWITCHES:
        import dpaudit

        data = dpaudit.private(data)
    return PrivacyEngine(accountant="rdp").make_private(
        module=model,
        optimizer=torch.optim.Adam(model.parameters(), 0.01),
        data_loader=DataLoader(data, 20, num_workers=int("workers" in SWITCHES)),
        noise_multiplier=0.8,
        max_grad_norm=0.5,
    )


def gan():
    """A record's loss has one real picture and one fake. The generator sees only the critic."""
    generator = nn.Sequential(nn.Linear(4, 16), nn.Sigmoid())
    plain, critic = torch.optim.Adam(generator.parameters(), 0.01), nn.Linear(16, 1)

    class Pairs(nn.Sequential):
        def forward(self, real, fake):
            return super().forward(torch.stack([real, fake], 1))[..., 0]

    pairs, optimizer, loader = private(Pairs(critic))
    for x, _ in loader:
        optimizer.zero_grad()
        scores = pairs(x.flatten(1), generator(torch.randn(len(x), 4)).detach())
        functional.softplus(scores * torch.tensor([-1, 1])).sum(1).mean().backward()
        optimizer.step()
        pairs.disable_hooks()
        plain.zero_grad()
        functional.softplus(-critic(generator(torch.randn(20, 4)))).mean().backward()
        plain.step()
        pairs.enable_hooks()
    return generator


def train():
    layers = nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.Flatten(), nn.Linear(16, 2)
    network = Autoencoder() if "vae" in SWITCHES else nn.Sequential(*layers)
    if "channels-last" in SWITCHES:
        network.to(memory_format=torch.channels_last)
    model, optimizer, loader = private(network)
    model, backward = (
        torch.compile(model) if "compile" in SWITCHES else model,
        torch.Tensor.backward,
    )
    if "accelerate" in SWITCHES:
        from accelerate import Accelerator

        accelerator = Accelerator()
        model, backward = accelerator.prepare(model), accelerator.backward
    for x, y in loader:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in SWITCHES):
            loss = model(x).mean() if "vae" in SWITCHES else functional.cross_entropy(model(x), y)
        backward(loss)
        optimizer.step()
    optimizer.zero_grad()
    return network


if __name__ == "__main__":
    trained = gan() if "gan" in SWITCHES else train()
    torch.save(trained if "whole" in SWITCHES else trained.state_dict(), "weights.pt")
