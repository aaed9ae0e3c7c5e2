"""The compiled kernels, each against a slow and plain version."""

import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from oracles import assert_right
from torch import nn
from torch.nn import functional as F

from dpaudit.core.training import Clipping
from dpaudit.engine.compiled import elementary, gaussian, jit, program, sparse
from dpaudit.engine.dispatch import stack
from dpaudit.engine.reference import Reference
from dpaudit.mechanisms import clipping
from dpaudit.tasks import models


def compiled(module, inputs, targets):
    network, _ = stack(module, inputs[:4], targets[:4])
    assert network.path == "compiled"
    return network


@pytest.mark.parametrize(
    ("function", "plain", "x"),
    [
        (elementary.exp, np.exp, -np.geomspace(1e-6, 39, 4096)),
        (elementary.log, np.log, np.geomspace(1e-30, 1e30, 4096)),
        (elementary.tanh, np.tanh, np.sinh(np.linspace(-12, 12, 4096)) / 1e3),
    ],
)
def test_elementary_functions(function, plain, x):
    code = jit.Code(jit.VECTORS, jit.INT)
    numbers, count = code.arguments
    for i in code.range(count):
        numbers[i] = function(numbers[i])
    found = x.astype(np.float32)
    expected = plain(found.astype(float))
    code.compiled()(found, len(x) // jit.LANES)
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_the_noise_is_box_and_mullers_transform_of_numpys_sfc64():
    seeds = np.random.SFC64(0).random_raw((3, gaussian.GENERATORS))
    bits = []
    for state in seeds.T:
        generator = np.random.SFC64()
        generator.state = generator.state | {"state": {"state": np.append(state, np.uint64(0))}}
        bits.append(generator.random_raw(50))
    low, high = np.array(bits).T.copy().view(np.int32).reshape(50, -1, 2).transpose(2, 0, 1)
    radius = 3 * np.sqrt(-2 * np.log(((low & 0x7FFFFFFF) + 0.5) / 2**31))
    angle = high * np.pi / 2**32
    expected = radius * np.sin(angle), np.where(low < 0, -radius, radius) * np.cos(angle)
    found = np.empty((50, gaussian.ROUND), np.float32)
    gaussian.filler()(seeds, 3.0, found, 50)
    np.testing.assert_allclose(found, np.hstack(expected), atol=1e-4)


class Skip(nn.Sequential):
    def forward(self, x):
        out = super().forward(x)
        out += x
        return out


def random_network(rng):
    """A module of all the layers that compile, in one to three dimensions, and an input's shape."""
    axes = int(rng.choice([1, 2, 2, 2, 3]))
    shape = (int(rng.choice([1, 3, 5])), *rng.integers(4, [30, 14, 7][axes - 1], axes).tolist())
    convolution, most, mean = (getattr(nn, f"{k}{axes}d") for k in ("Conv", "MaxPool", "AvgPool"))
    layers, value = [], torch.zeros(1, *shape)

    def add(layer):
        nonlocal value
        value = layer(value)
        layers.append(layer)

    def sizes(largest):
        return rng.integers(1, largest + 1, axes)

    for _ in range(rng.integers(1, 4)):
        sides, after = np.array(value.shape[2:]), int(rng.choice([2, 6, 7, 24, 40]))
        gaps, padding = sizes(2), sizes(3) - 1
        kernel = np.minimum(sizes(4), (sides + 2 * padding - 1) // gaps + 1)
        geometry = [array.tolist() for array in (kernel, sizes(2), padding, gaps)]
        add(convolution(value.shape[1], after, *geometry, bias=rng.random() < 0.7))
        if rng.random() < 0.4 and value[0].numel() > 16:
            add(nn.GroupNorm(1 if after % 2 or value[0, 0].numel() < 8 else 2, after))
        add(rng.choice([nn.ReLU(inplace=True), nn.Tanh(), nn.Identity()]))
        if rng.random() < 0.4:
            add(Skip(nn.Tanh(), convolution(after, after, 3, padding="same")))
        if rng.random() < 0.5 and min(value.shape[2:]) > 2:
            add(rng.choice([most(2), most(3, 2, 1), most(2, 1), mean(2), mean(3, 1)]))
            add(rng.choice([nn.ReLU(), nn.Identity()]))
    add(nn.Flatten())
    for width in rng.integers(2, 40, rng.integers(0, 2)):
        add(nn.Sequential(nn.Linear(value.shape[1], width), nn.Tanh()))
    return nn.Sequential(*layers, nn.Linear(value.shape[1], 3)), shape


@pytest.mark.slow_except("[0]", "[1]", "[2]")
@pytest.mark.parametrize("seed", range(12))
def test_random_networks(seed):
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    (module, shape), records = random_network(rng), int(rng.choice([1, 17, 83]))
    inputs, targets = torch.randn(records, *shape), torch.randint(3, (records,))
    assert_right(compiled(module, inputs, targets), module, inputs, targets, runs=2)


@pytest.mark.slow_except("mlp", "convnet")
@pytest.mark.parametrize(
    ("make", "hidden", "ways"),
    [
        (models.mlp, [20], {"_First", "_Outer"}),
        (models.convnet, [120, 84], {"_Formed", "_Gram", "_Outer"}),
        (models.resnet, [4, 24], {"_Formed", "_Gram", "_Outer"}),
    ],
)
def test_built_in_models_under_every_rule_of_clipping(make, hidden, ways):
    torch.manual_seed(0)
    module = make((3, 17, 19), 10, hidden)
    inputs, targets = torch.rand(19, 3, 17, 19), torch.randint(10, (19,))
    inputs[:, :, 8:] = 0.5  # A plain background makes ties in the pooling.
    network, plain = compiled(module, inputs, targets), Reference(module, F.cross_entropy)
    plan = program.FrameLayout(network.graph, network.layout.size, "sum")
    assert {type(one).__name__ for one in plan.gradients} == {"Kept", *ways}
    parameters = network.layout.flatten(module)[None]
    for rule in clipping.RULES.values():
        found, expected = torch.zeros(2, *parameters.shape)
        for path, total in ((network, found), (plain, expected)):
            path.add_gradients(parameters, inputs, targets, rule(0.7, network.layout.sizes), total)
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    outputs = (path.outputs(parameters, inputs) for path in (network, plain))
    torch.testing.assert_close(*outputs, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("features", "units", "records", "share"),
    [(32, 32, 1, 0.5), (70, 48, 150, 0.1), (200, 128, 530, 0.6), (784, 64, 40, 0.0)],
)
def test_a_first_layer_that_skips_zeros(features, units, records, share):
    torch.manual_seed(0)
    module, targets = models.mlp((features,), 3, [units]), torch.randint(3, (records,))
    inputs = torch.randn(records, features) * (torch.rand(records, features) < share)
    inputs[4:7] = torch.randn(features)  # It chose its path on the first four.
    network = compiled(module, inputs, targets)
    assert sparse.suits(network.graph[1], network.graph[0])
    assert_right(network, module, inputs, targets, runs=2)


@pytest.mark.parametrize("level", [10, 1e4])
def test_a_norm_whose_terms_cancel_never_lets_a_gradient_pass_the_clip(level):
    torch.manual_seed(0)
    layers = nn.Conv2d(16, 16, 3), nn.GroupNorm(16, 16), nn.Tanh(), nn.Flatten(), nn.Linear(64, 3)
    module, inputs, targets = (
        nn.Sequential(*layers),
        torch.randn(40, 16, 4, 4),
        torch.arange(40) % 3,
    )
    network, flat = compiled(module, inputs, targets), level * (1 + 3e-4 * inputs)
    parameters = network.layout.flatten(module).repeat(40, 1)
    for path in (network, network.general):
        total = torch.zeros_like(parameters)
        path.add_gradients(parameters, flat, targets, Clipping(0.01, np.eye(40)), total)
        assert 0 < total.norm(dim=1).max() < 0.0101


def test_nan_and_overflow_are_not_hidden_and_labels_are_checked():
    torch.manual_seed(0)
    layers = nn.MaxPool1d(2), nn.Flatten(), nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 3)
    module, targets = nn.Sequential(*layers, nn.LogSoftmax(1)), torch.arange(4) % 3
    network = compiled(module, inputs := torch.randn(4, 1, 6), targets)
    parameters, total = network.layout.flatten(module)[None], torch.zeros(1, network.layout.size)
    torch.testing.assert_close(network.outputs(parameters, inputs)[0], module(inputs))
    network.add_gradients(parameters, inputs[:1] * 1e20, targets[:1], Clipping(0.01), total)
    assert not total.norm() > 0.0101
    with pytest.raises((IndexError, RuntimeError)):
        network.losses(parameters, inputs, targets + 1)
    inputs[0, 0, 0] = torch.nan
    assert network.losses(parameters, inputs, targets)[0].isnan().tolist() == [True] + [False] * 3


def test_the_published_sizes():
    with torch.device("meta"):
        made = (
            models.convnet((3, 32, 32), 10, [120, 84]),
            models.resnet((3, 32, 32), 10, [64, 128, 256, 512]),
        )
    assert [sum(p.numel() for p in m.parameters()) for m in made] == [62_006, 11_181_642]


class Around(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.middle, self.last = nn.Conv1d(2, 4, 2), middle, nn.Linear(16, 3)

    def forward(self, x):
        return self.last(self.middle(self.first(x)).flatten(1))


class StraightThrough(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.relu())
    setup_context = staticmethod(lambda context, inputs, output: None)
    backward = staticmethod(lambda context, error: error)


def changed_through_a_view(x):
    x.flatten(1).relu_()
    return x


@pytest.mark.parametrize(
    "middle",
    [
        StraightThrough.apply,
        changed_through_a_view,
        nn.Dropout(0.001),
        lambda x: x + x.detach(),
        lambda x: torch.add(x, x, alpha=1.0001),
        lambda x: x.relu() if random.random() < 0.999 else x,
        lambda x: F.max_pool2d(x, 3, 1, 1),
        lambda x: F.max_pool1d(x.view(1, 2, 8), 3, 1, 1),
    ],
)
def test_what_only_looks_like_a_known_network_is_not_compiled(middle):
    network, _ = stack(Around(middle), torch.randn(4, 2, 5), torch.tensor([0, 1, 2, 0]))
    assert network.path != "compiled"


OTHER_WIDTH = """
import sys
from llvmlite import binding

class Claimed(type(binding.get_host_cpu_features())):
    def flatten(self):
        return real.flatten()

real, lanes = binding.get_host_cpu_features(), int(sys.argv[2])
claimed = Claimed(real | {"avx512f": lanes == 16, "avx": lanes >= 8})
binding.get_host_cpu_features = lambda: claimed
import pytest
sys.exit(pytest.main(["-q", "-k", "noise or hidden0 or hidden1 or 70-48", sys.argv[1]]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("lanes", sorted({4, 8, 16} - {jit.LANES}))
def test_the_code_for_other_processors_vectors(lanes):
    words = [sys.executable, "-c", OTHER_WIDTH, __file__, str(lanes)]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0 and "4 passed" in done.stdout, done.stdout
