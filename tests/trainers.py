"""Training functions for `dpaudit check`: correct ones, and one for each known kind of fault.

All claim noise multiplier 2, sampling rate 0.1 and 50 steps.
"""

import functools
import math
import warnings

import torch
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.nn import functional as F
from torch.utils.data import DataLoader

NOISE, RATE, STEPS = 2.0, 0.1, 50
OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.1),
    "momentum": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=1e-3),
    "adam": functools.partial(torch.optim.Adam, lr=0.01),
}


def with_opacus(
    model, dataset, mode="hooks", optimizer="sgd", noise=NOISE, fault=None, per_layer=False
):
    from opacus import PrivacyEngine

    warnings.simplefilter("ignore")
    if fault == "running statistics":
        model = nn.Sequential(nn.BatchNorm1d(dataset[0][0].numel(), affine=False), model)
    plain, tensors = OPTIMIZERS[optimizer](model.parameters()), len(list(model.parameters()))
    private, wrapped, *criterion, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=plain,
        data_loader=DataLoader(dataset, batch_size=100, shuffle=True),
        noise_multiplier=noise,
        max_grad_norm=[tensors**-0.5] * tensors if per_layer else 1.0,
        clipping="per_layer" if per_layer else "flat",
        grad_sample_mode=mode,
        poisson_sampling=fault != "shuffling",
    )
    loss = criterion[0] if criterion and fault != "unwrapped loss" else F.cross_entropy
    for _ in range(5):
        for x, y in loader:
            wrapped.zero_grad()
            loss(private(x), y).backward()
            (plain if fault == "unwrapped optimizer" else wrapped).step()
    return private


def by_hand(
    model, dataset, fault=None, optimizer="sgd", noise=NOISE, clip=1.0, rate=RATE, steps=STEPS
):
    x, y = dataset.tensors
    named = dict(model.named_parameters())
    descent, size = OPTIMIZERS[optimizer](named.values()), 100
    if fault == "seeded":
        torch.manual_seed(7)

    def loss(parameters, x, y):
        return F.cross_entropy(functional_call(model, parameters, (x[None],)), y[None])

    def shrunk(gradients, bound):
        norms = sum(g.flatten(1).square().sum(1) for g in gradients).sqrt()
        return [torch.tensordot((bound / (norms + 1e-9)).clamp(max=1), g, 1) for g in gradients]

    for _ in range(2 * steps if fault == "more steps" else steps):
        batch = torch.rand(len(x)) < (1.5 * rate if fault == "larger batches" else rate)
        each = [torch.zeros(1, *p.shape) for p in named.values()]
        if batch.any():
            detached = {name: p.detach() for name, p in named.items()}
            each = list(vmap(grad(loss), (None, 0, 0))(detached, x[batch], y[batch]).values())
        if fault == "no clipping":
            sums = [g.sum(0) for g in each]
        elif fault == "per layer":
            sums = [shrunk([g], clip)[0] for g in each]
        elif fault == "clip the mean":
            sums = [size * g for g in shrunk([g.sum(0, keepdim=True) / size for g in each], clip)]
        elif fault == "clip the sum":
            sums = shrunk([g.sum(0, keepdim=True) for g in each], clip)
        else:
            sums = shrunk(each, 2 * clip if fault == "wrong clip norm" else clip)
        scale = noise * {
            "noise over batch": clip / size,
            "clip squared": clip**2,
            "unscaled": 1,
        }.get(fault, clip)
        drawn = {}
        for (name, p), total in zip(named.items(), sums, strict=True):
            key = p.shape if fault == "shared noise" else name
            z = drawn.setdefault(key, torch.randn(1 if fault == "one scalar" else p.shape))
            silent = (fault == "quiet biases" and p.dim() == 1) or (
                fault == "first tensor only" and name != next(iter(named))
            )
            p.grad = (total + (0 if silent else scale * z)) / size
        descent.step()
    return model


def dpzero(model, dataset, noise=NOISE, clip=1.0, clipped=True):
    x, y = dataset.tensors
    (weight,) = model.parameters()
    with torch.no_grad():
        for _ in range(STEPS):
            batch, u, losses = torch.rand(len(x)) < RATE, torch.randn_like(weight), []
            for shift in (1e-3, -2e-3):
                weight += shift * u
                losses.append(F.cross_entropy(model(x[batch]), y[batch], reduction="none"))
            slopes = (losses[0] - losses[1]) / 2e-3
            total = slopes.clamp(-clip, clip).sum() if clipped else slopes.sum()
            weight += (1e-3 - 0.1 * (total + noise * clip * torch.randn(())) / 100) * u
    return model


def _make(function, **options):
    return functools.partial(function, **options)


CORRECT = {
    "opacus": with_opacus,
    "opacus, ghost, momentum": _make(with_opacus, mode="ghost", optimizer="momentum"),
    "opacus, per layer, adam": _make(with_opacus, per_layer=True, optimizer="adam"),
    "by hand": _make(by_hand, clip=math.pi),
    "by hand, adam": _make(by_hand, optimizer="adam", clip=0.1),
}
# Each with the probe that should be named, and words of its cause.
BROKEN = {
    "85% of the noise": (_make(with_opacus, noise=0.85 * NOISE), "gauge", "too small"),
    "noise over batch": (_make(by_hand, fault="noise over batch"), "gauge", "batch size"),
    "clip squared": (_make(by_hand, fault="clip squared", clip=0.5), "gauge", "clip norm"),
    "unscaled": (_make(by_hand, fault="unscaled", clip=2.0), "gauge", "clip norm"),
    "no clipping": (_make(by_hand, fault="no clipping"), "gauge", "not clipped"),
    "wrong clip norm": (_make(by_hand, fault="wrong clip norm"), "gauge", "clip norm"),
    "unwrapped optimizer": (_make(with_opacus, fault="unwrapped optimizer"), "gauge", "unwrapped"),
    "unwrapped loss": (
        _make(with_opacus, mode="ghost", fault="unwrapped loss"),
        "gauge",
        "unwrapped",
    ),
    "per layer": (_make(by_hand, fault="per layer"), "spread", "each layer"),
    "clip the mean": (_make(by_hand, fault="clip the mean"), "gauge", "after averaging"),
    "shared noise": (_make(by_hand, fault="shared noise"), "shared-tensors", "shared"),
    "one scalar": (_make(by_hand, fault="one scalar"), "shared-columns", "shared"),
    "quiet biases": (_make(by_hand, fault="quiet biases"), "biases-1", "bias"),
    "first tensor only": (_make(by_hand, fault="first tensor only"), "weights-2", "second weight"),
    "more steps": (_make(by_hand, fault="more steps"), "gauge", "more steps"),
    "larger batches": (_make(by_hand, fault="larger batches"), "gauge", "larger batches"),
    "running statistics": (_make(with_opacus, fault="running statistics"), "buffers", "buffer"),
}
