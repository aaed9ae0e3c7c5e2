"""Training functions for `dpaudit check`: correct ones, and one for each known kind of fault.

All claim noise multiplier 1, sampling rate 0.1 and 10 steps.
"""

import copy
import functools
import math
import os
import warnings
from unittest import mock

import torch
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

NOISE, RATE, STEPS = 1.0, 0.1, 10
OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.1),
    "momentum": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=1e-3),
    "adam": functools.partial(torch.optim.Adam, lr=0.01),
    "signs": functools.partial(torch.optim.Adam, lr=0.01, betas=(0.0, 0.0)),
}


def with_opacus(
    model,
    dataset,
    mode="hooks",
    optimizer="sgd",
    noise=NOISE,
    fault=None,
    per_layer=False,
    steps=STEPS,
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
    for _ in range(round(steps * RATE)):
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
    rate = 5 / y.bincount()[y] if fault == "balanced" else rate
    x = {
        "own maximum": lambda: x / x.abs().max().clamp(min=1e-6),
        "own moments": lambda: (x - x.mean(0)) / (x.std(0) + 1e-6),
    }.get(fault, lambda: x)()
    if fault == "seeded":
        torch.manual_seed(7)

    def loss(parameters, x, y):
        return F.cross_entropy(functional_call(model, parameters, (x[None],)), y[None])

    def shrunk(gradients, bound):
        norms = sum(g.flatten(1).square().sum(1) for g in gradients).sqrt()
        return [torch.tensordot((bound / (norms + 1e-9)).clamp(max=1), g, 1) for g in gradients]

    for _ in range(2 * steps if fault == "more steps" else steps):
        batch = torch.rand(len(x)) < (1.5 * rate if fault == "larger batches" else rate)
        while fault == "redraw empty" and not batch.any():
            batch = torch.rand(len(x)) < rate
        if fault == "skip empty" and not batch.any():
            continue
        each = [p.new_zeros(1, *p.shape) for p in named.values()]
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
            z = drawn.setdefault(key, torch.randn(1 if fault == "one scalar" else p.shape).to(p))
            if fault == "own bytes":  # No fault, but a generator that is not seen.
                bits = torch.frombuffer(bytearray(os.urandom(2 * p.numel())), dtype=torch.int16)
                z = torch.special.ndtri((bits + 0.5) / 2**16 + 0.5).reshape(p.shape)
            silent = (fault == "quiet biases" and p.dim() == 1) or (
                fault == "first tensor only" and name != next(iter(named))
            )
            if fault == "touched weights":
                z = z * (total != 0)
            p.grad = (total + (0 if silent else scale * z)) / size
        descent.step()
    return model


def dpzero(model, dataset, noise=NOISE, clip=1.0, clipped=True, shuffled=False):
    x, y = dataset.tensors
    (weight,) = model.parameters()
    with torch.no_grad():
        places = torch.randperm(len(x)) % round(1 / RATE)
        for step in range(STEPS):
            batch, u, losses = torch.rand(len(x)) < RATE, torch.randn_like(weight), []
            if shuffled:
                batch = places == step % round(1 / RATE)
            for shift in (1e-3, -2e-3):
                weight += shift * u
                losses.append(F.cross_entropy(model(x[batch]), y[batch], reduction="none"))
            slopes = (losses[0] - losses[1]) / 2e-3
            total = slopes.clamp(-clip, clip).sum() if clipped else slopes.sum()
            weight += (1e-3 - 0.1 * (total + noise * clip * torch.randn(())) / 100) * u
    return model


def on_pixels(model, dataset, **options):
    x, y = dataset.tensors
    return by_hand(model, TensorDataset(x / 255, y), **options)


def in_half_precision(model, dataset, **options):
    x, y = dataset.tensors
    return by_hand(model.half(), TensorDataset(x.half(), y), **options)


def best_of_three(model, dataset):
    x, y = dataset.tensors
    models = [by_hand(copy.deepcopy(model), dataset) for _ in range(3)]
    return min(models, key=lambda one: F.cross_entropy(one(x), y).item())


def with_wrong_ghost_norm(model, dataset, on_bias):
    """Each norm is right for inputs with no sequence axis."""
    from opacus.grad_sample import GradSampleModuleFastGradientClipping as Ghost

    right = Ghost.NORM_SAMPLERS[nn.Linear]

    def wrong(layer, inputs, gradients):
        norms = right(layer, inputs, gradients)
        if gradients.dim() == 3 and on_bias and layer.bias is not None:
            norms[layer.bias] = torch.linalg.matrix_norm(gradients @ gradients.mT)
        if gradients.dim() == 3 and not on_bias:
            norms[layer.weight] = (gradients.norm(dim=2) * inputs[0].norm(dim=2)).norm(dim=1)
        return norms

    with mock.patch.dict(Ghost.NORM_SAMPLERS, {nn.Linear: wrong}):
        return with_opacus(model, dataset, mode="ghost")


def _make(function, **options):
    return functools.partial(function, **options)


CORRECT = {
    "opacus": with_opacus,
    "opacus, ghost, momentum": _make(with_opacus, mode="ghost", optimizer="momentum"),
    "opacus, per layer, adam": _make(with_opacus, per_layer=True, optimizer="adam"),
    "by hand": _make(by_hand, clip=math.pi),
    "by hand, adam": _make(by_hand, optimizer="adam", clip=0.1),
    "by hand, pixels": on_pixels,
    "by hand, half precision": in_half_precision,
}
# Each with the probe that should be named, and words of its cause.
BROKEN = {
    "80% of the noise": (_make(with_opacus, noise=0.8 * NOISE), "gauge", "too small"),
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
    "quiet biases": (_make(by_hand, fault="quiet biases"), "biases-2", "bias"),
    "first tensor only": (_make(by_hand, fault="first tensor only"), "biases-2", "second bias"),
    "more steps": (_make(by_hand, fault="more steps"), "gauge", "More steps"),
    "larger batches": (_make(by_hand, fault="larger batches"), "gauge", "larger batches"),
    "own maximum": (_make(by_hand, fault="own maximum"), "outlier", "preprocessing"),
    "own moments": (_make(by_hand, fault="own moments"), "outlier", "preprocessing"),
    "touched weights": (_make(by_hand, fault="touched weights"), "rows", "without a gradient"),
    "half precision, per layer": (
        _make(in_half_precision, fault="per layer"),
        "spread",
        "each layer",
    ),
    "running statistics": (_make(with_opacus, fault="running statistics"), "buffers", "buffer"),
}
