"""The gauge in real trainings: planting it in torch, JAX and Keras, and reading its checkpoint."""

import copy
import functools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, cli_json
from opacus import PrivacyEngine
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset
from trainers import by_hand, with_opacus

import dpaudit
from dpaudit import AuditError
from dpaudit.checkpoints.manifest import Manifest

pytestmark = pytest.mark.filterwarnings("ignore")
CLAIM = {"noise_multiplier": 2.0, "sample_rate": 0.1, "steps": 50}


def records(count):
    return TensorDataset(torch.rand(count, 100), torch.randint(4, (count,)))


def gauged(**options):
    """A model, and 1,000 records to train it on, of which 200 are the gauge's."""
    torch.manual_seed(0)
    model, options = nn.Linear(100, 4), CLAIM | {"max_weights": 40_000, "seed": 0} | options
    return model, dpaudit.plant(records(800), "secret.npz", "gauge", 200, model=model, **options)


def audit(checkpoint, **options):
    return dpaudit.audit_checkpoint("secret.npz", checkpoint, **CLAIM | options)


def said(result):
    return " ".join(str(result).split())


def trained(noise=2.0, schedule=None, masks=False, epochs=5, decay=0.0):
    model, planted = gauged()
    private, optimizer, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1, weight_decay=decay),
        data_loader=DataLoader(planted, 100),
        noise_multiplier=noise,
        max_grad_norm=1.0,
    )
    rates = (schedule or functools.partial(lr_scheduler.ExponentialLR, gamma=1))(optimizer)
    for x, y in (batch for _ in range(epochs) for batch in loader):
        optimizer.zero_grad()
        cross_entropy(private(x), y).backward()
        kept = {p: p.abs() <= p.abs().median() for p in optimizer.params if masks}
        for p, mask in kept.items():
            p.grad_sample *= mask
        optimizer.pre_step()
        for p, mask in kept.items():
            p.grad *= mask
        optimizer.original_optimizer.step()
        rates.step()
    return model


COSINE = functools.partial(lr_scheduler.CosineAnnealingLR, T_max=50)
STEEP = functools.partial(lr_scheduler.ExponentialLR, gamma=0.87)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "noise", "status"), [("hooks", 2.0, 0), ("ghost", 1.4, 1)])
def test_through_opacus_and_audited_in_another_process(mode, noise, status, capsys):
    model, planted = gauged()
    assert "adds 200 records" in (words := capsys.readouterr().err) and "MB" in words
    torch.save(with_opacus(model, planted, mode, "adam", noise, steps=50).state_dict(), "model.pt")
    claim = ["--epsilon", 1.66, "--sample-rate", 0.1, "--steps", 50]
    found, result = cli_json("checkpoint", "secret.npz", "model.pt", *claim, "--out", "a")
    assert (found, result["kind"], result["epsilon_lower"]) == (status, "checkpoint", 0)
    assert result["apparent_noise_multiplier"] == pytest.approx(noise, rel=0.15)
    at_that_noise = result["estimates"]["epsilon_at_apparent_noise"]
    exact = dpaudit.account(**CLAIM | {"noise_multiplier": result["apparent_noise_multiplier"]})
    assert at_that_noise["value"] == pytest.approx(exact.epsilon_upper, rel=0.005)
    assert "not a bound" in at_that_noise["condition"] and Path("a/noise.png").exists()
    assert dpaudit.report("a").gauge.steps_seen == 50


@pytest.mark.parametrize("training", [{"schedule": COSINE}, {"schedule": STEEP}, {"decay": 0.5}])
def test_unequal_steps_hide_no_shortfall(training):
    result = audit(trained(**training))
    assert result.verdict == "consistent" and "learning rate" not in said(result)
    assert result.apparent_noise_multiplier == pytest.approx(2, rel=0.1)
    assert "other tensors. Not checked: sensitivity, sampling, steps" in said(result)
    assert audit(trained(noise=1.3, **training)).verdict == "violated"


def test_final_weights_alone_need_a_declared_schedule():
    weights = dict(trained(noise=1.63, schedule=COSINE).named_parameters())
    hidden = audit(weights)
    assert hidden.verdict == "inconclusive" and "--schedule" in hidden.cause
    assert "if the learning rate was as declared" in said(audit(weights, schedule="constant"))
    declared = audit(weights, schedule="cosine")
    assert declared.verdict == "inconclusive" and "below the claimed 2" in declared.cause
    listed = audit(weights, schedule=1 + np.cos(np.pi * np.arange(50) / 50))
    assert listed.apparent_noise_multiplier == pytest.approx(1.63, rel=0.1)


def test_masking_is_never_accused():
    result = audit(trained(masks=True))
    assert result.verdict != "violated" and result.p_value > 0.5


def test_a_consistent_result_says_why_its_interval_misses_the_claim():
    result = audit(trained(noise=2.5))
    assert result.verdict == "consistent" and "interval lies above the claim" in said(result)


def test_more_steps_than_claimed_are_not_passed():
    result = audit(trained(noise=2.4, epochs=7))
    assert result.verdict == "inconclusive" and "moved 70 times" in result.cause


def test_local_steps_are_not_tallied():
    """Each record is a client, whose two local steps are clipped together."""
    model, planted = gauged(max_weights=4000, steps=10, noise_multiplier=4.0)
    x, y = planted.tensors
    for _ in range(10):
        start = nn.utils.parameters_to_vector(model.parameters()).detach()
        total = 4.0 * torch.randn_like(start)
        for row in (torch.rand(len(x)) < 0.1).nonzero():
            nn.utils.vector_to_parameters(start.clone(), model.parameters())
            for _ in range(2):
                model.zero_grad()
                cross_entropy(model(x[row]), y[row]).backward()
                for p in model.parameters():
                    p.data -= p.grad
            update = nn.utils.parameters_to_vector(model.parameters()).detach() - start
            total += update / update.norm().clamp(min=1)
        nn.utils.vector_to_parameters(start + total / 100, model.parameters())
    result = audit(model, steps=10, noise_multiplier=4.0)
    assert result.verdict == "inconclusive" and "local step" in result.warnings[0]
    assert audit(model, steps=10, noise_multiplier=4.0, schedule="constant").verdict == "consistent"


def test_steps_that_were_thrown_away_are_not_tallied():
    model, planted = gauged()
    real = by_hand(copy.deepcopy(model), planted, noise=2.0, steps=50)
    by_hand(model, planted, noise=0.8, steps=49)
    model(planted.tensors[0][:1])
    nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(real.parameters()), model.parameters()
    )
    result = audit(model)
    assert result.verdict == "inconclusive" and "jumped" in result.warnings[0]


def test_a_gauged_model_can_be_copied_after_a_functional_gradient():
    model, planted = gauged(max_weights=4000)
    weights, x = dict(model.named_parameters()), planted.tensors[0][:2]
    torch.func.grad(lambda w: torch.func.functional_call(model, w, (x,)).sum())(weights)
    assert torch.equal(copy.deepcopy(model)(x), model(x))


def test_updates_that_keep_only_signs_are_not_passed():
    model, planted = gauged(max_weights=20_000)
    by_hand(model, planted, noise=1.6, steps=50, optimizer="signs")
    assert "far from Gaussian" in audit(model).cause


def test_a_resumed_run_goes_on_with_its_tally():
    model, planted = gauged()
    half = copy.deepcopy(
        with_opacus(copy.deepcopy(model), planted, noise=2.0, steps=20).state_dict()
    )
    model, planted = gauged()
    model.load_state_dict({key.removeprefix("_module."): one for key, one in half.items()})
    assert audit(with_opacus(model, planted, noise=2.0, steps=30)).gauge.steps_seen == 50


@pytest.mark.parametrize("told_when", ["planting", "auditing"])
def test_per_layer_clipping_needs_the_gauges_share(told_when):
    share = {told_when: {"clip_share": 3**-0.5}}
    model, planted = gauged(**share.get("planting", {}))
    model = with_opacus(model, planted, noise=1.2, per_layer=True, steps=50)
    told = audit(model, **share.get("auditing", {}))
    assert told.verdict == "violated" and told.power_condition is None
    if told_when == "auditing":
        assert (
            audit(model).verdict != "violated"
            and audit(model).power_condition == "clipping was flat"
        )


def test_a_pruned_gauge_is_never_consistent():
    weights = dict(trained(noise=1.9).state_dict())
    (gauge,) = (one for key, one in weights.items() if "gauge" in key and "tally" not in key)
    gauge[gauge.abs() < gauge.abs().quantile(0.1)] = 0
    result = audit(weights)
    assert result.verdict == "inconclusive" and "pruning" in result.cause
    assert result.detectable_noise_ratio == 0 and result.apparent_noise_multiplier is None


def test_a_gauge_that_measured_nothing_says_why():
    model, planted = gauged(max_weights=4000)

    def cause(**claim):
        result = dpaudit.audit_checkpoint("secret.npz", model, **claim or CLAIM)
        assert result.verdict == "inconclusive"
        return result.cause

    assert "never trained" in cause()
    by_hand(model, records(1000))
    assert "no canary reached them" in cause()
    by_hand(model, planted, noise=0.0)
    assert "add --sample-rate and --steps" in cause(epsilon=4)
    dpaudit.plant(records(80), "other.npz", "gauge", model=nn.Linear(100, 4), **CLAIM)
    with pytest.raises(AuditError, match="does not match this checkpoint"):
        dpaudit.audit_checkpoint("other.npz", model, **CLAIM)
    with pytest.raises(AuditError, match="no gauge"):
        audit(dpaudit.strip(model))
    with pytest.raises(AuditError, match="other canaries"):
        gauged(steps=60)


@pytest.mark.parametrize(
    ("name", "cause"), [("correct", "Plant a new gauge"), ("low", "below the claimed")]
)
def test_a_gauge_of_release_2_is_read_and_settles_nothing(name, cause):
    """Each of its signs is plain under the claim, so no training can be refuted by them."""
    folder = ROOT / "tests/stored/release-2-gauge"
    result = dpaudit.audit_checkpoint(folder / "secret.npz", folder / f"{name}.pt", **CLAIM)
    assert result.verdict == "inconclusive" and cause in result.cause
    assert result.apparent_noise_multiplier == pytest.approx(
        2 if name == "correct" else 1, rel=0.15
    )


@pytest.mark.slow
def test_ranks_agree_on_one_manifest():
    script = ROOT / "tests/scripts/gauged.py"
    words = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    done = subprocess.run(
        [*words, "--nproc_per_node=2", script, "ranks"], capture_output=True, text=True
    )
    assert done.returncode == 0 and done.stderr.count("the gauge adds") == 1, done.stderr
    assert sorted(os.listdir()) == ["model.pt", "secret.npz"] and Manifest.load(Path("secret.npz"))
    result = audit("model.pt")
    assert result.verdict == "consistent" and result.gauge.steps_seen == 50


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stack", "files"),
    [("jax", ("2.0.pkl", "1.3.pkl")), ("keras", ("2.0.weights.h5", "1.3.keras"))],
)
def test_other_frameworks_under_a_decaying_learning_rate(stack, files):
    words = [sys.executable, ROOT / "tests/scripts/gauged.py", stack]
    done = subprocess.run(
        words, capture_output=True, text=True, env=os.environ | {"KERAS_BACKEND": "jax"}
    )
    assert done.stdout.split() == ["consistent", "violated"], done.stderr[-3000:]
    correct, low = map(audit, files)
    assert (correct.verdict, low.verdict, correct.gauge.steps_seen) == (
        "consistent",
        "violated",
        50,
    )
    assert correct.apparent_noise_multiplier == pytest.approx(2, rel=0.12)
