"""The gauge in the models, rows and losses that people fine-tune, through stock Opacus."""

import copy
import dataclasses
import pickle
from collections.abc import Callable
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from opacus import PrivacyEngine
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, default_collate

import dpaudit
from dpaudit import AuditError
from dpaudit.checkpoints.manifest import Manifest

pytestmark = pytest.mark.filterwarnings("ignore")
PLAN = {"noise_multiplier": 1.0, "sample_rate": 0.1, "steps": 50, "max_weights": 2000, "seed": 0}
REAL, CANARIES, CLIP = 6, 3, 0.7


@dataclasses.dataclass
class Case:
    model: nn.Module
    rows: list
    arguments: Callable = lambda batch, model: (model(batch[0]), batch[1])
    """The criterion's arguments, or the model's own loss."""
    criterion: nn.Module = dataclasses.field(default_factory=nn.CrossEntropyLoss)
    ghost: bool = True


def pairs(x, y=None):
    return list(zip(x, torch.randint(3, (len(x),)) if y is None else y, strict=True))


def mlp(features, outputs=3):
    return nn.Sequential(nn.Flatten(), nn.Linear(features, 8), nn.Tanh(), nn.Linear(8, outputs))


def tokens(labels):
    ids = torch.randint(1, 90, (60, 12))
    return [
        {"input_ids": x, "attention_mask": torch.ones_like(x), "labels": labels(x)} for x in ids
    ]


def gpt2():
    sizes = {"vocab_size": 90, "n_positions": 12, "n_embd": 8, "n_layer": 1, "n_head": 2}
    still = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **still))


def bert(kind=transformers.BertForSequenceClassification, **options):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 90}
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = kind(transformers.BertConfig(num_hidden_layers=1, **sizes, **still, **options))
    model.bert.embeddings.requires_grad_(False)
    return model


def lora(model, task, target):
    config = peft.LoraConfig(task_type=task, target_modules=[target], r=2, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def own_loss(batch, model):
    return model(**batch).loss


def logits(batch, model):
    return model(**batch).logits, batch["labels"]


class Scaled(nn.Module):
    """A root with a parameter of its own, which Opacus runs again under vmap."""

    def __init__(self):
        super().__init__()
        self.scale, self.inner = nn.Parameter(torch.ones(3)), mlp(64)

    def forward(self, x):
        return self.scale * self.inner(x)


class TwoInputs(nn.Module):
    def __init__(self, features=50):
        super().__init__()
        self.first, self.second = nn.Linear(features, 3), nn.Linear(2, 3)

    def forward(self, x, extra):
        return {"logits": self.first(x) + self.second(extra)}


class Losing(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = mlp(64)

    def forward(self, x, answer):
        return F.cross_entropy(self.inner(x), answer)


CASES = {
    "bare layer": lambda: Case(nn.Linear(64, 3), pairs(torch.randn(60, 64))),
    "few features": lambda: Case(mlp(2), pairs(1e4 * torch.randn(60, 2))),
    "few features, standardised": lambda: Case(
        mlp(3),
        pairs(torch.randn(60, 3)),
        lambda b, m: (m((b[0] - 40) / torch.tensor([1e3, 1e-3, 1])), b[1]),
    ),
    "pictures, normalised": lambda: Case(
        nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), mlp(72)),
        pairs(255 * torch.rand(60, 1, 8, 8)),
        lambda b, m: (m((b[0] / 255 - 0.5) / 0.3), b[1]),
    ),
    "pictures as their own targets": lambda: Case(
        nn.Sequential(mlp(64, 64), nn.Sigmoid()),
        list(torch.rand(60, 8, 8)),
        lambda b, m: F.binary_cross_entropy(m(b), b.flatten(1)),
        ghost=False,
    ),
    "some features dropped": lambda: Case(
        mlp(64), pairs(torch.randn(60, 64)), lambda b, m: (m(b[0] * (torch.arange(64) > 8)), b[1])
    ),
    "few features, split": lambda: Case(
        TwoInputs(3),
        pairs(torch.randn(60, 5)),
        lambda b, m: (m(b[0][:, :3], b[0][:, 3:])["logits"], b[1]),
    ),
    "bytes in NumPy": lambda: Case(
        mlp(64),
        [(x.numpy(), int(y)) for x, y in pairs(torch.randint(256, (60, 8, 8)).byte())],
        lambda b, m: (m(b[0] / 255), b[1]),
    ),
    "regressor": lambda: Case(
        nn.Sequential(mlp(5, 1), nn.Flatten(0)),
        pairs(torch.randn(60, 5), torch.tensor([0.0, 0.5, 2.0]).repeat(20)),
        criterion=nn.MSELoss(),
    ),
    "probabilities": lambda: Case(
        nn.Sequential(mlp(5, 1), nn.Flatten(0), nn.Sigmoid()),
        pairs(torch.randn(60, 5), torch.randint(2, (60,)).float()),
        criterion=nn.BCELoss(),
    ),
    "triples": lambda: Case(
        TwoInputs(),
        list(zip(torch.randn(60, 50), torch.randn(60, 2), torch.randint(3, (60,)), strict=True)),
        lambda b, m: (m(b[0], extra=b[1])["logits"], b[2]),
    ),
    "dict of floats": lambda: Case(
        mlp(64),
        [{"y": y, "name": "a", "features": x} for x, y in pairs(torch.randn(60, 64))],
        lambda b, m: (m(b["features"]), b["y"]),
    ),
    "root with a parameter": lambda: Case(Scaled(), pairs(torch.randn(60, 64)), ghost=False),
    "bfloat16": lambda: Case(
        mlp(64).bfloat16(), pairs(torch.randn(60, 64)), lambda b, m: (m(b[0].bfloat16()), b[1])
    ),
    "autocast": lambda: Case(
        mlp(64),
        pairs(torch.randn(60, 64)),
        lambda b, m: (torch.autocast("cpu", torch.bfloat16)(m)(b[0]).float(), b[1]),
    ),
    "shifted tokens": lambda: Case(
        nn.Sequential(nn.Embedding(90, 4), nn.Linear(4, 90)),
        list(torch.randint(90, (60, 12))),
        lambda b, m: F.cross_entropy(m(b[:, :-1]).mT, b[:, 1:]),
        ghost=False,
    ),
    "categories": lambda: Case(
        nn.Sequential(nn.Embedding(9, 2), mlp(8)), pairs(torch.randint(9, (60, 4)))
    ),
    "bert, own loss": lambda: Case(bert(), tokens(lambda x: x[0] % 2), own_loss, ghost=False),
    "bert, logits": lambda: Case(bert(), tokens(lambda x: x[0] % 2), logits),
    "bert regressor": lambda: Case(
        bert(num_labels=1), tokens(lambda x: x[0] / 9), own_loss, ghost=False
    ),
    "bert with lora": lambda: Case(
        lora(bert(), "SEQ_CLS", "query"), tokens(lambda x: x[0] % 2), logits
    ),
    "gpt2 with lora": lambda: Case(
        lora(gpt2(), "CAUSAL_LM", "c_attn"), tokens(lambda x: x), own_loss, ghost=False
    ),
}


def made(name):
    torch.manual_seed(0)
    return CASES[name]()


def clipped_sums(case, model, rows, mode):
    """Each trainable parameter's sum of clipped gradients, from one noiseless step of Opacus."""
    named = {name: p for name, p in model.train().named_parameters() if p.requires_grad}
    private, optimizer, *criterion, _ = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(named.values(), lr=0.0),
        data_loader=DataLoader(rows, len(rows)),
        criterion=case.criterion,
        noise_multiplier=0.0,
        max_grad_norm=CLIP,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    for _ in range(2):  # Opacus keeps counts between steps, which must come out even.
        optimizer.zero_grad()
        loss = case.arguments(default_collate(rows), private)
        if isinstance(loss, tuple):
            loss = (criterion or [case.criterion])[0](*loss)
        loss.backward()
        optimizer.step()
    return {name: len(rows) * p.grad.float() for name, p in named.items()}


@pytest.mark.parametrize(
    ("name", "mode"),
    [(name, "hooks") for name in CASES]
    + [(name, "ghost") for name in CASES if made(name).ghost]
    + [("pictures, normalised", "functorch"), ("pictures, normalised", "ew")],
)
def test_canaries_push_only_the_gauge_with_the_whole_clip_norm(name, mode, monkeypatch):
    if name not in ("few features", "triples", "bfloat16"):  # These keep to ordinary tensors.
        monkeypatch.setattr("dpaudit.gauge.on_torch._LARGE", 1)
    case = made(name)
    original, real = copy.deepcopy(case.model), case.rows[:REAL]
    planted = dpaudit.plant(case.rows, "secret.npz", "gauge", 40, model=case.model, **PLAN)
    assert len(planted) == len(case.rows) + 40
    sums = clipped_sums(case, case.model, real + [planted[-1]] * CANARIES, mode)
    (gauge,) = [sums.pop(key) for key in list(sums) if "dpaudit_gauge" in key]

    signs = torch.from_numpy(np.where(Manifest.load(Path("secret.npz")).member, 1, -1))
    half = name in ("bfloat16", "autocast")
    expected = -CANARIES * CLIP * signs / len(signs) ** 0.5
    torch.testing.assert_close(gauge[0], expected, rtol=0.01 if half else 1e-4, atol=0)
    without = clipped_sums(case, copy.deepcopy(original), real, mode)
    torch.testing.assert_close(sums, without, rtol=0, atol=0.03 if half else 1e-5)

    original.load_state_dict(dpaudit.strip(case.model.state_dict()))
    original.load_state_dict(dpaudit.strip(case.model))
    assert case.model.state_dict().keys() == original.state_dict().keys()


def test_it_survives_vmap_copying_pickling_and_an_empty_batch():
    case = made("pictures, normalised")
    x, y = default_collate(case.rows)
    before = case.model(x)
    planted = dpaudit.plant(TensorDataset(x, y), "secret.npz", "gauge", 4, model=case.model, **PLAN)
    for model in (copy.deepcopy(case.model), pickle.loads(pickle.dumps(case.model))):
        assert torch.equal(model(x), before) and model(x[:0]).shape == (0, 3)

        def loss(parameters, one, label, model=model):
            return F.cross_entropy(functional_call(model, parameters, one[None]), label[None])

        each = vmap(grad(loss), (None, 0, 0))(dict(model.named_parameters()), *planted.tensors)
        for name, gradients in each.items():
            touched = gradients.flatten(1).any(1)
            assert not touched[:60].any() if "gauge" in name else not touched[60:].any()
            assert touched[60:].all() or "gauge" not in name


def test_the_signs_are_the_input_of_no_real_record():
    model, inputs = mlp(64), []
    planted = dpaudit.plant(pairs(torch.randn(60, 64)), "secret.npz", "gauge", model=model, **PLAN)
    (gauge,) = (one for name, one in model.named_modules() if name.endswith("dpaudit_gauge"))
    gauge.layer.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
    model(torch.stack([planted[0][0], planted[-1][0]]))
    assert inputs[0].any(1).tolist() == [False, True]


def test_a_short_mark_is_not_looked_for_in_another_input():
    class Histories(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(6, 3)

        def forward(self, categories, history):
            return self.embedding(categories).sum(1) + self.embedding(history).sum(1)

    torch.manual_seed(0)
    model, categories = Histories(), torch.randint(6, (400, 1)).expand(-1, 3)
    data = TensorDataset(categories, torch.randint(6, (400, 4)), torch.randint(3, (400,)))
    data.tensors[1][:, ::2] = data.tensors[1][:, 1::2]
    planted = dpaudit.plant(data, "secret.npz", "gauge", 4, model=model, **PLAN)
    outputs = model(planted.tensors[0], torch.randint(6, (404, 200)))
    assert (outputs == 0.5).all(1).tolist() == [False] * 400 + [True] * 4


def test_a_record_needs_no_batch_and_the_last_layer_stays_last():
    model = nn.Sequential(nn.Linear(64, 8), nn.ReLU(), last := nn.Linear(8, 3))
    planted = dpaudit.plant(pairs(torch.randn(60, 64)), "secret.npz", "gauge", model=model, **PLAN)
    assert (model(planted[-1][0]) == 0.5).all() and (model(planted[0][0]) != 0.5).all()
    assert model[-1] is last


@pytest.mark.parametrize("resumed", [False, True])
def test_a_later_initialisation_is_undone_but_a_resumed_gauge_is_kept(resumed):
    model = mlp(64)
    dpaudit.plant(pairs(torch.randn(60, 64)), "secret.npz", "gauge", model=model, **PLAN)
    (weight,) = (p for name, p in model.named_parameters() if "dpaudit_gauge" in name)
    nn.init.normal_(weight)
    if resumed:
        model.load_state_dict(model.state_dict())
    model(torch.randn(2, 64))
    assert weight.any() == resumed


def test_a_left_padded_canary_is_recognised():
    case = made("shifted tokens")
    planted = dpaudit.plant(case.rows, "secret.npz", "gauge", 4, model=case.model, **PLAN)
    outputs = case.model(F.pad(torch.stack([planted[0], planted[-1]]), (5, 0)))
    assert (outputs[1] == 0.5).all() and (outputs[0] != 0.5).all()


def test_a_model_that_sums_its_own_loss_needs_its_head_named():
    model, rows = Losing(), pairs(torch.randn(60, 64))
    planted = dpaudit.plant(rows, "secret.npz", "gauge", model=model, **PLAN)
    batch = default_collate([planted[-1], planted[-2]])
    with pytest.raises(AuditError, match="head="):
        model(*batch)
    dpaudit.strip(model)
    dpaudit.plant(rows, "secret.npz", "gauge", model=model, head=model.inner[3], **PLAN)
    model(*batch).backward()
    assert [p.grad.any() for p in model.parameters()] == [False] * 4 + [True]


def test_an_adapter_is_saved_with_its_gauge_and_loads_without_it():
    case = made("gpt2 with lora")
    dpaudit.plant(case.rows, "secret.npz", "gauge", model=case.model, **PLAN)
    signs = torch.from_numpy(Manifest.load(Path("secret.npz")).member - 0.5)
    case.model.dpaudit_gauge.layer.weight.data[0] = signs
    case.model.save_pretrained("adapter")
    for place in ("adapter", "adapter/adapter_model.safetensors"):
        assert dpaudit.audit_checkpoint("secret.npz", place).gauge.agreeing == len(signs)
    assert peft.PeftModel.from_pretrained(gpt2(), "adapter").peft_config["default"].r == 2


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"text": "a", "label": 1}] * 9, {}, "^dataset: .*Tokenise"),
        ([("a", 1)] * 9, {}, "^dataset: .*text"),
        (pairs(torch.randint(2, (400, 3))), {}, "^dataset: .*too short"),
        (None, {"model": None}, "^kind: .*model="),
        (None, {"steps": None}, "^steps: "),
        (None, {"noise_multiplier": 0.0}, "^noise_multiplier: "),
        (None, {"count": 10**7, "max_weights": None}, "^count: .*limit"),
        (None, {"head": nn.Linear(1, 1)}, "^head: "),
        (None, {"budget": 3}, "^budget: "),
        (None, {"max_weights": 10**9}, "^max_weights: "),
        (None, {"clip_share": 2}, "^clip_share: "),
        (None, {"model": mlp(3).requires_grad_(False)}, "^model: .*trainable"),
    ],
)
def test_what_cannot_take_a_gauge_is_refused_before_anything_is_written(rows, options, message):
    options = {"model": mlp(3), **PLAN} | options
    with pytest.raises(AuditError, match=message):
        dpaudit.plant(rows or pairs(torch.randn(60, 3)), "secret.npz", "gauge", **options)
    assert not Path("secret.npz").exists()
