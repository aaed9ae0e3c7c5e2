"""Every path of the engine against plain autograd, one record and one model at a time."""

import itertools

import numpy as np
import peft
import pytest
import torch
import transformers
from networks import ResNet, Transformer
from oracles import assert_matches_autograd
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from dpaudit import AuditError
from dpaudit.core.training import Clipping
from dpaudit.engine import directions, layered, products
from dpaudit.engine.dispatch import stack
from dpaudit.tasks import models, transformer

LAYERED = "layer by layer"


@pytest.mark.slow_except("[0]", "[1]", "[2]", "[3]")
@pytest.mark.parametrize("seed", range(16))
def test_random_chains(seed):
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    sizes = rng.integers(2, 45, rng.integers(2, 5)).tolist()
    kinds = [nn.ReLU] if seed % 2 else [nn.ReLU, nn.Tanh, nn.GELU, lambda: nn.ELU(inplace=True)]
    layers = []
    for before, after in itertools.pairwise(sizes):
        layers += [nn.Linear(before, after, bias=rng.random() < 0.7), rng.choice(kinds)()]
    records = int(rng.choice([1, 7, 32, 45]))
    inputs, targets = torch.randn(records, sizes[0]), torch.randint(sizes[-1], (records,))
    assert_matches_autograd(nn.Sequential(*layers[:-1]), inputs, targets, "linear chain")


@pytest.mark.parametrize(
    ("features", "records", "dtype"),
    [(5, 530, torch.float32), (2700, 6, torch.float32), (5, 9, torch.float64)],
    ids=["long batch", "wide model", "double precision"],
)
def test_chains_of_unusual_sizes(features, records, dtype):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(features, 40), nn.ReLU(), nn.Linear(40, 3)).to(dtype)
    inputs, targets = torch.randn(records, features, dtype=dtype), torch.randint(3, (records,))
    assert_matches_autograd(module, inputs, targets, "linear chain", runs=2)


class Handwritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.first = nn.Linear(5, 3), nn.Linear(6, 5)

    def forward(self, x):
        hidden = F.leaky_relu(self.first(x.view(x.size(0), -1)), 0.2)
        return F.log_softmax(self.head(hidden), dim=1)


class BareParameter(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(6, 3))

    def forward(self, x):
        return torch.sin(x.flatten(1) @ self.matrix)


def test_a_chain_written_by_hand():
    torch.manual_seed(0)
    inputs, targets = torch.randn(9, 2, 3), torch.randint(3, (9,))
    assert_matches_autograd(Handwritten(), inputs, targets, "linear chain")


def test_a_bare_parameter_under_a_custom_loss(monkeypatch):
    monkeypatch.setattr(layered, "_CPU_NUMBERS", 100)  # Forces several chunks.
    torch.manual_seed(0)
    inputs, targets = torch.randn(19, 6), torch.randn(19, 3)
    assert_matches_autograd(BareParameter(), inputs, targets, LAYERED, F.l1_loss, warning="matrix")


@pytest.mark.parametrize("seed", range(24))
def test_random_convolutions(seed):
    torch.manual_seed(seed)
    rng, axes = np.random.default_rng(seed), 1 + seed % 2
    inputs, layers, channels = torch.randn(5, 4, *rng.integers(13, 17, axes)), [], 4
    for _ in range(2):
        stride, after = rng.integers(1, 3, axes).tolist(), int(rng.choice([4, 6, 48]))
        paddings = [0, 1, "valid", *["same"] * 2 * (max(stride) == 1)]
        convolution = (nn.Conv1d, nn.Conv2d)[axes - 1](
            channels,
            after,
            rng.integers(1, 4, axes).tolist(),
            stride,
            paddings[rng.integers(len(paddings))],
            int(rng.integers(1, 3)),
            groups=int(rng.integers(1, 3)),
            bias=rng.random() < 0.7,
            padding_mode=str(rng.choice(["zeros", "zeros", "circular"])),
        )
        norm = nn.GroupNorm(2, after) if rng.random() < 0.5 else nn.Identity()
        layers += [convolution, norm, rng.choice([nn.ReLU(inplace=True), nn.Tanh()])]
        channels = after
    body = nn.Sequential(*layers, nn.Flatten())
    module = nn.Sequential(body, nn.Linear(body(inputs).shape[1], 3))
    for parameter in list(module.parameters())[:-1]:
        parameter.requires_grad_(rng.random() < 0.8)
    module.to(dtype := torch.float64 if seed % 3 == 0 else torch.float32)
    assert_matches_autograd(module, inputs.to(dtype), torch.randint(3, (5,)), LAYERED)


@pytest.mark.parametrize("seed", range(12))
def test_random_transformers(seed):
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    vocabulary, length = int(rng.choice([5, 90])), int(rng.choice([1, 3, 12]))
    module = Transformer(vocabulary, length, 8, tied=seed % 2, batch_first=seed % 4 < 2)
    for parameter in module.parameters():
        parameter.requires_grad_(rng.random() < 0.85)
    inputs, targets = torch.randint(vocabulary, (6, length)), torch.randint(vocabulary, (6,))
    assert_matches_autograd(module, inputs, targets, LAYERED)


@pytest.mark.parametrize("kind", ["words", "each word", "pictures"])
def test_the_built_in_transformer_with_products_large_enough_for_their_own_kernel(kind):
    torch.manual_seed(0)
    inputs = torch.rand(9, 32, 32) if kind == "pictures" else torch.randint(70, (9, 32))
    targets = torch.randint(70, (9, 32) if kind == "each word" else (9,))
    module = transformer.of([inputs.numpy()], [targets.numpy()], [64])
    assert products.is_large(torch.empty(9 * 32, 64), module.blocks[0].mix.weight)
    assert_matches_autograd(module, inputs, targets, LAYERED, runs=2)


def test_a_language_model_sees_no_later_word():
    tokens = torch.randint(9, (1, 6)).repeat(2, 1)
    tokens[1, 4] = 9
    logits = transformer.of([tokens.numpy()], [tokens.numpy()], [16, 16])(tokens)
    assert (logits[0] != logits[1]).any(0).tolist() == [False] * 4 + [True] * 2


@pytest.mark.parametrize("target", ["c_attn", "c_fc"])
def test_adapters_among_frozen_layers(target):
    torch.manual_seed(0)
    sizes = {"vocab_size": 99, "n_positions": 16, "n_embd": 96, "n_layer": 2, "n_head": 2}
    module = LanguageModel(0.0)
    module.model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    adapters = peft.LoraConfig(r=2, target_modules=[target], fan_in_fan_out=True)
    for layer in peft.inject_adapter_in_model(adapters, module).modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
    inputs, targets = torch.randint(99, (8, 16)), torch.randint(99, (8,))
    assert_matches_autograd(module, inputs, targets, LAYERED, runs=2)


class OwnBias(nn.Module):
    """A frozen layer whose bias is trained, and a trained one whose bias comes from the record."""

    def __init__(self):
        super().__init__()
        self.frozen, self.head = nn.Linear(70, 70), nn.Linear(70, 3, bias=False)
        self.frozen.weight.requires_grad_(False)

    def forward(self, x):
        return F.linear(self.frozen(x).tanh(), self.head.weight, x[0, :3].sin())


def test_biases_that_are_not_their_layers_own():
    torch.manual_seed(0)
    assert_matches_autograd(OwnBias(), torch.randn(7, 70), torch.randint(3, (7,)), LAYERED)


@pytest.mark.parametrize(
    ("count", "size", "dtype"),
    [
        (5, 2410, torch.float32),
        (2, 65, torch.float32),
        (3, 96, torch.float32),
        (20, 700, torch.float32),
        (5, 200, torch.float64),
        (6, 6, torch.float32),
    ],
)
def test_every_way_to_orthonormal_directions_gives_the_same_basis(count, size, dtype):
    drawn = torch.randn(4, count, size, dtype=dtype, generator=torch.Generator().manual_seed(0))
    basis, triangle = np.linalg.qr(drawn.mT.double().numpy())
    expected = basis * np.sign(triangle.diagonal(0, 1, 2))[:, None]
    np.testing.assert_allclose(directions.orthonormal(drawn).mT, expected, atol=2e-5)


class LanguageModel(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        sizes = {"vocab_size": 20, "n_positions": 6, "n_embd": 8, "n_layer": 1, "n_head": 2}
        rates = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), dropout)
        self.model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **rates))

    def forward(self, x):
        return self.model(x).logits[:, -1]


def test_a_library_transformer_with_causal_attention():
    torch.manual_seed(0)
    inputs, targets = torch.randint(20, (4, 6)), torch.randint(20, (4,))
    assert_matches_autograd(LanguageModel(0.0), inputs, targets, LAYERED)
    assert stack(LanguageModel(0.1), inputs, targets)[1] == []


@pytest.mark.slow_except("ResNet")
@pytest.mark.parametrize(
    ("make", "side"),
    [
        (ResNet, 8),
        (lambda: models.cnn((1, 28, 28), 10, [32]), 28),
        (lambda: models.resnet((1, 8, 8), 10, [4, 67]), 8),
    ],
)
def test_image_networks(make, side):
    torch.manual_seed(0)
    assert_matches_autograd(make(), torch.randn(5, 1, side, side), torch.randint(10, (5,)), LAYERED)


class AfterConvolution(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.middle = nn.Conv2d(2, 4, 2), middle

    def forward(self, x):
        return self.middle(self.first(x)).view(len(x), -1)


@pytest.mark.parametrize(
    "middle",
    [
        nn.Identity(),
        nn.AvgPool2d(2),
        nn.AdaptiveMaxPool2d(2),
        nn.InstanceNorm2d(4, affine=True),
        nn.LayerNorm([4, 4, 4]),
        nn.LocalResponseNorm(2),
        nn.PixelShuffle(2),
        nn.ReflectionPad2d(1),
        nn.RMSNorm(4),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv3d(1, 2, 2)),
    ],
    ids=lambda middle: type(middle).__name__,
)
def test_what_follows_a_convolution_stays_on_the_fast_path(middle):
    torch.manual_seed(0)
    inputs, targets = torch.randn(3, 2, 5, 5), torch.randint(4, (3,))
    assert_matches_autograd(AfterConvolution(middle), inputs, targets, LAYERED)


class Odd(nn.Module):
    """Uses one layer twice and another never, and would mix a batch if it were given one."""

    def __init__(self, middle):
        super().__init__()
        self.twice, self.middle, self.unused = nn.Linear(6, 6), middle, nn.Linear(2, 2)

    def forward(self, x):
        hidden = self.middle(self.twice(x + x.mean(0)))
        return self.twice(hidden[0] if isinstance(hidden, tuple) else hidden).mean(1)


class Checkpointed(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(6, 6), nn.LayerNorm(6))

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Adapted(nn.Module):
    """Changes in place its input, and a frozen layer's output."""

    def __init__(self):
        super().__init__()
        self.frozen, self.adapter = nn.Linear(6, 3).requires_grad_(False), nn.Linear(6, 3)

    def forward(self, x):
        x -= 0.5
        output = self.frozen(x)
        output += self.adapter(x)
        return output


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, layer = (
            nn.Embedding(5, 4),
            nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True),
        )
        self.encoder = nn.TransformerEncoder(layer, 1)

    def forward(self, x):
        return self.encoder(self.tokens(x), src_key_padding_mask=x == 0)[:, 0]


def test_changes_in_place_and_padding_masks():
    torch.manual_seed(0)
    inputs, targets = torch.randn(4, 6), torch.randint(3, (4,))
    before = inputs.clone()
    assert_matches_autograd(Adapted(), inputs, targets, LAYERED)
    assert inputs.equal(before)
    assert_matches_autograd(Padded(), torch.tensor([[1, 2, 0], [3, 0, 0]] * 2), targets, LAYERED)


class Branching(nn.Module):
    def forward(self, x):
        return x.tanh() if x.sum() > 0 else x


@pytest.mark.parametrize(
    ("middle", "path", "warning"),
    [
        (nn.Tanh, LAYERED, None),
        (lambda: nn.Sequential(*[nn.Linear(6, 6), nn.Tanh()] * 2), LAYERED, None),
        (Checkpointed, "one record at a time", "cannot be stacked"),
        (nn.PReLU, LAYERED, "'middle' (PReLU)"),
        (lambda: nn.ConvTranspose1d(2, 2, 1), LAYERED, "'middle' (ConvTranspose1d)"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)), LAYERED, "'middle."),
        (lambda: nn.LSTM(6, 6, batch_first=True), "one record at a time", "'middle' (LSTM)"),
        (Branching, "one record at a time", "cannot be stacked"),
    ],
)
def test_other_layers_are_right_and_named(middle, path, warning):
    torch.manual_seed(0)
    inputs, targets = torch.randn(5, 2, 6), torch.randint(6, (5,))
    assert_matches_autograd(Odd(middle()), inputs, targets, path, warning=warning)


def test_each_run_and_record_has_its_own_dropout():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Dropout(0.5), nn.Linear(64, 2, bias=False))
    inputs, targets = torch.ones(8, 64), torch.zeros(8, dtype=torch.long)
    network, warnings = stack(module, inputs, targets)
    parameters, total = torch.zeros(2, 128), torch.zeros(2, 128)
    network.add_gradients(parameters, inputs, targets, Clipping(), total)
    assert not warnings and not total[0].equal(total[1]) and len(total[0, 64:].unique()) > 4
    assert total[:, 64:].mean() == pytest.approx(4, abs=0.4)  # Kept by half of the records.


def test_a_nan_parameter_is_not_hidden():
    module = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))
    inputs, targets = torch.ones(2, 3), torch.tensor([0, 1])
    network, _ = stack(module, inputs, targets)
    parameters = network.layout.flatten(module).repeat(2, 1)
    parameters[0, 0] = torch.nan
    total = torch.zeros_like(parameters)
    network.add_gradients(parameters, inputs, targets, Clipping(1.0), total)
    assert total[0].isnan().any() and total[1].isfinite().all()


def test_batch_norm_is_refused_with_the_remedy():
    module = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4, affine=False))
    with pytest.raises(AuditError, match="GroupNorm"):
        stack(module, torch.ones(2, 3), torch.tensor([0, 1]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(40, 40)), "changes the buffer"),
        (lambda: nn.Sequential(nn.Embedding(2, 1, max_norm=1), nn.Flatten()), "max_norm"),
        (lambda: nn.LazyLinear(2), "lazy"),
    ],
)
def test_a_model_that_cannot_be_audited_is_refused(audit, make, message):
    torch.manual_seed(0)
    with pytest.raises(AuditError, match=message):
        audit(model=make(), data=(torch.randint(2, (130, 40)), torch.arange(130) % 2))
