"""Checkpoints that the real libraries wrote load into a model that gives the same outputs."""

import copy
import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from dpaudit.core.errors import AuditError
from dpaudit.readers.checkpoints import load_into, read_state

lightning, opacus, peft, transformers = map(
    pytest.importorskip, ("lightning", "opacus", "peft", "transformers")
)
pytestmark = pytest.mark.filterwarnings("ignore")

TOKENS = torch.arange(12).reshape(2, 6)
FEATURES = torch.linspace(-1, 1, 32).reshape(8, 4)
SMALL = {
    "vocab_size": 16,
    "hidden_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 12,
    "max_position_embeddings": 8,
}


def mlp():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))


def gpt2(**changes):
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SMALL | changes))


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**SMALL))


def mixtral():
    config = transformers.MixtralConfig(**SMALL, num_key_value_heads=2, num_local_experts=2)
    return transformers.MixtralForCausalLM(config)


def base():
    """The same weights each time, like a pre-trained model."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return gpt2()


def lora(model=None, **changes):
    settings = {"r": 2, "target_modules": ["c_attn"], "modules_to_save": ["ln_f"]} | changes
    return peft.get_peft_model(model or base(), peft.LoraConfig(task_type="CAUSAL_LM", **settings))


def trained(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 4
    return model


def assert_same(loaded, saved, inputs=TOKENS):
    first, second = (model.eval()(inputs) for model in (loaded, saved))
    if not isinstance(first, torch.Tensor):
        first, second = first[0], second[0]
    assert torch.equal(first, second)


def rewrite(path, change):
    save_file({key: tensor.clone() for key, tensor in change(load_file(path)).items()}, path)


def without(text):
    return lambda state: {key: tensor for key, tensor in state.items() if text not in key}


def as_pickles(folder):
    """Turn a folder's safetensors into the .bin files that transformers 4 wrote."""

    def renamed(text):
        return text.replace("model", "pytorch_model").replace(".safetensors", ".bin")

    for path in list(Path(folder).glob("model*")):
        if path.suffix == ".json":
            path.with_name(renamed(path.name)).write_text(renamed(path.read_text()))
        else:
            torch.save(load_file(path), path.with_name(renamed(path.name)))
        path.unlink()


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize("shard_size", ["1GB", "2KB"])
def test_pretrained_folders(shard_size, pickled):
    saved = trained(gpt2())
    saved.dpaudit_gauge = nn.Linear(3, 1, bias=False)
    saved.save_pretrained("saved", max_shard_size=shard_size)
    if pickled:
        as_pickles("saved")
    indexes = list(Path("saved").glob("*.index.json"))
    assert len(indexes) == (shard_size == "2KB")
    for source in ["saved", *indexes]:
        assert_same(load_into(gpt2(), source), saved)
        ((key, gauge),) = read_state(source, only="dpaudit_gauge").items()
        assert key == "dpaudit_gauge.weight" and torch.equal(gauge, saved.dpaudit_gauge.weight)
        assert read_state(source, only="dpaudit_canaries") == {}


def test_keys_that_transformers_converts():
    saved = trained(mixtral())
    saved.save_pretrained("saved")
    assert read_state("saved").keys() != saved.state_dict().keys()
    assert_same(load_into(mixtral(), "saved"), saved)
    assert_same(load_into(mixtral(), saved.state_dict()), saved)
    rewrite("saved/model.safetensors", without("experts.1.w1"))
    with pytest.raises(AuditError, match="as it was trained"):
        load_into(mixtral(), "saved")


def test_the_hubs_gpt2_keys():
    saved = trained(gpt2())
    stale = {"h.0.attn.bias": torch.ones(1, 1, 8, 8), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    assert_same(load_into(gpt2(), saved.transformer.state_dict() | stale), saved)
    with pytest.raises(AuditError, match=r"both 'wte\.weight' and 'transformer\.wte\.weight'"):
        load_into(gpt2(), saved.state_dict() | {"wte.weight": torch.zeros(16, 8)})


def test_the_hubs_bert_keys():
    saved = trained(transformers.BertForPreTraining(transformers.BertConfig(**SMALL)))
    state = {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for key, tensor in saved.state_dict().items()
    }
    state["bert.embeddings.position_ids"] = torch.arange(8)[None]
    assert_same(load_into(bert(), state), saved)
    assert_same(load_into(transformers.BertModel(saved.config), state), saved.bert)
    with pytest.raises(AuditError, match=r"has no 'classifier\.weight'"):
        load_into(transformers.BertForSequenceClassification(saved.config), state)


def test_a_transformer_whose_head_was_replaced():
    def build():
        model = transformers.BertForSequenceClassification(transformers.BertConfig(**SMALL))
        model.classifier = nn.Linear(8, 7)
        model.bert.pooler.dense = nn.Sequential(nn.Linear(8, 8))
        return model

    saved = trained(build())
    saved.save_pretrained("saved")
    assert_same(load_into(build(), "saved"), saved)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, r"has no 'transformer\.h\.2"),
        ({"num_hidden_layers": 1}, r"no place for the checkpoint's 'transformer\.h\.1"),
        ({"vocab_size": 17}, r"shape \(16, 8\) in the checkpoint, \(17, 8\) here"),
        ({"tie_word_embeddings": False}, r"has no 'lm_head\.weight'"),
    ],
)
def test_another_architecture_is_refused(changes, message):
    gpt2().save_pretrained("saved")
    with pytest.raises(AuditError, match=message):
        load_into(gpt2(**changes), "saved")


def test_a_missing_weight_that_transformers_overlooks_is_refused(monkeypatch):
    monkeypatch.setattr(transformers.GPT2LMHeadModel, "_keys_to_ignore_on_load_missing", ["wpe"])
    with pytest.raises(AuditError, match=r"has no 'transformer\.wpe\.weight'"):
        load_into(gpt2(), without("wpe")(gpt2().state_dict()))


def test_damaged_and_ambiguous_folders():
    gpt2().save_pretrained("saved", max_shard_size="2KB")
    index = Path("saved/model.safetensors.index.json")
    listed = json.loads(index.read_text())["weight_map"]
    for name, message in [
        ("../other.safetensors", "outside its folder"),
        (str(Path("other.safetensors").absolute()), "outside its folder"),
        ("lost.safetensors", r"Cannot read .*lost\.safetensors"),
        (min(listed.values()), "disagree about 'new'"),
    ]:
        index.write_text(json.dumps({"weight_map": listed | {"new": name}}))
        with pytest.raises(AuditError, match=message):
            read_state("saved")
    shard = Path("saved", min(listed.values()))
    shard.write_bytes(shard.read_bytes()[:-9])
    assert read_state("saved", only="dpaudit_gauge") == {}  # It opens no shard.
    Path("saved/pytorch_model.bin").write_text("version https://git-lfs.github.com/spec/v1")
    for source, message in [
        (shard, "is damaged"),
        ("saved/pytorch_model.bin", "unsupported format"),
        ("saved/config.json", "not an index"),
        ("saved", "has both"),
        (".", "has none of"),
        ({"model": mlp().state_dict(), "state_dict": mlp().state_dict()}, "several state dicts"),
        ({"epoch": 3}, "no state dict"),
    ]:
        with pytest.raises(AuditError, match=message):
            read_state(source)


def test_untied_weights_never_load_into_a_tied_model():
    saved = trained(gpt2(tie_word_embeddings=False))
    saved.save_pretrained("saved")
    for source in ("saved", saved):
        with pytest.raises(AuditError, match=r"wte\.weight' to 'lm_head\.weight'.*untied"):
            load_into(gpt2(), source)
        assert_same(load_into(gpt2(tie_word_embeddings=False), source), saved)


def test_a_tied_weight_may_be_left_out_but_an_empty_one_may_not():
    def build():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        model[1].weight = model[0].weight
        model.first, model.second = (nn.Parameter(torch.empty(0)) for _ in range(2))
        return model

    saved = build()
    for key in ("0.weight", "1.weight", "neither"):
        assert_same(load_into(build(), without(key)(saved.state_dict())), saved, FEATURES)
    with pytest.raises(AuditError, match="has no 'second'"):
        load_into(build(), without("second")(saved.state_dict()))
    saved[0].weight.data[0] = torch.nan  # A run that diverged is still tied.
    load_into(build(), saved)


@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize("factory", [base, lora])
def test_adapters(factory, safe):
    model = base()
    model.dpaudit_gauge = nn.Linear(3, 1, bias=False)
    saved = trained(lora(model, modules_to_save=["ln_f", "dpaudit_gauge"]))
    saved.save_pretrained("saved", safe_serialization=safe)
    for source in ("saved", *Path("saved").glob("adapter_model.*")):
        assert_same(load_into(factory(), source), saved)
    (gauge,) = read_state("saved", only="dpaudit_gauge").values()
    assert torch.equal(gauge, model.dpaudit_gauge.weight)


def test_whole_models_from_peft():
    saved = trained(lora())
    torch.save(saved.state_dict(), "whole.pt")
    assert_same(load_into(lora(gpt2()), "whole.pt"), saved)
    with pytest.raises(AuditError, match="build the PeftModel"):
        load_into(base(), "whole.pt")
    merged = saved.merge_and_unload()
    merged.save_pretrained("merged")
    assert_same(load_into(lora(), "merged"), merged)


def test_an_adapter_with_untied_embeddings():
    untied = gpt2(tie_word_embeddings=False)
    saved = trained(lora(copy.deepcopy(untied)))
    saved.save_pretrained("saved", save_embedding_layers=True)
    assert_same(load_into(untied, "saved"), saved)
    with pytest.raises(AuditError, match="untied"):
        load_into(gpt2(), "saved")


def test_an_adapter_that_does_not_fit_is_refused(monkeypatch):
    lora().save_pretrained("saved")
    for model, message in [
        (lora(lora_alpha=32), "lora_alpha=32"),
        (lora(target_modules=["c_attn", "c_fc"]), "has no .*c_fc"),
        (lora().get_base_model(), "already has an adapter"),
        (gpt2(num_hidden_layers=1), "no place for"),
        (gpt2(hidden_size=4), "has the shape"),
        (mlp(), "peft cannot load"),
    ]:
        with pytest.raises(AuditError, match=message):
            load_into(model, "saved")
    rewrite("saved/adapter_model.safetensors", without("h.1.attn.c_attn.lora_B"))
    with pytest.raises(AuditError, match=r"has no .*lora_B"):
        load_into(base(), "saved")
    Path("saved/adapter_config.json").unlink()
    with pytest.raises(AuditError, match=r"no adapter_config\.json"):
        load_into(base(), "saved")
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(AuditError, match="pip install peft"):
        load_into(base(), "saved")


class Classifier(lightning.LightningModule):
    def __init__(self, rate=0.1, private=False, folder=Path("runs"), kind=nn.Tanh):
        super().__init__()
        self.save_hyperparameters()
        self.model = opacus.GradSampleModule(mlp()) if private else mlp()

    def forward(self, inputs):
        return self.model(inputs)

    def training_step(self, batch, index):
        return self(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.rate)


def test_lightning():
    saved = Classifier(np.float64(0.1), private=True)
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=1, logger=False, enable_progress_bar=False
    )
    trainer.fit(saved, DataLoader(FEATURES, batch_size=8))
    trainer.save_checkpoint("last.ckpt")
    whole = torch.load("last.ckpt", weights_only=False)
    assert "model._module.0.weight" in whole["state_dict"]
    assert whole["hyper_parameters"] and whole["optimizer_states"][0]["state"]
    for model in (Classifier(), Classifier(private=True), mlp()):
        assert_same(load_into(model, "last.ckpt"), saved, FEATURES)
    assert_same(load_into(Classifier(), saved.model), saved, FEATURES)
    saved.average = mlp()
    with pytest.raises(AuditError, match=r"'model\.0\.weight' and 'average\.0\.weight'"):
        load_into(mlp(), saved)


class WithModule(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.module = nn.Linear(4, 4)

    def forward(self, inputs):
        return self.module(super().forward(inputs))


@pytest.mark.parametrize("build", [mlp, WithModule, lambda: nn.DataParallel(mlp())])
def test_wrappers_at_any_depth(build):
    saved = build()
    wrapped = nn.Sequential(nn.DataParallel(torch.compile(saved, backend="eager")))
    for source in (saved, nn.DataParallel(saved), wrapped):
        assert_same(load_into(build(), source), saved, FEATURES)
    assert_same(load_into(nn.Sequential(build()), wrapped), saved, FEATURES)


@pytest.mark.parametrize("core", [b"numpy.core", b"numpy._core"])
def test_opacus_with_a_numpy_epsilon(core):
    engine, model = opacus.PrivacyEngine(accountant="rdp"), mlp()
    saved, optimizer, _ = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        data_loader=DataLoader(TensorDataset(FEATURES), batch_size=4),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )
    saved(FEATURES).sum().backward()
    optimizer.step()
    extras = {"epsilon": np.float64(engine.get_epsilon(1e-5)), "losses": np.ones(3, np.float32)}
    engine.save_checkpoint(path="new.pt", module=saved, optimizer=optimizer, checkpoint_dict=extras)
    with zipfile.ZipFile("new.pt") as new, zipfile.ZipFile("saved.pt", "w") as renamed:
        for name in new.namelist():
            renamed.writestr(name, new.read(name).replace(b"numpy._core", core))
    assert_same(load_into(mlp(), "saved.pt"), saved, FEATURES)
