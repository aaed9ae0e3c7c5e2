"""Whole commands on the stand-in device, as CUDA and, without float64, as Apple's MPS."""

import contextlib
import json
import math
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import stand_in
import torch
from helpers import sure
from networks import ResNet, Transformer
from on_device import on_device
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dpaudit
from dpaudit import AuditError, Canary, Strategy
from dpaudit.adversaries import ADVERSARIES
from dpaudit.canaries.gradient import crafted
from dpaudit.engine import gaussian_noise
from dpaudit.extend import Mechanism
from dpaudit.game import training
from dpaudit.mechanisms import MECHANISMS

OWN_MECHANISM = f"{Path(__file__).parents[2] / 'attacks/own_mechanism.py'}:LookAhead"
SMALL = {"models": 16, "mechanism.steps": 4}
NOISY = SMALL | {"mechanism.noise_multiplier": 2.0}
IN_FLOAT64 = {"noisy-zogd", "ridge", "likelihood-ratio", "shuffle", "known-directions"}


def run(recipe, settings=None, **options):
    return dpaudit.run(recipe, settings, **{"workers": 1, "progress": False} | options)


@contextlib.contextmanager
def with_the_cpus_noise():
    """Let the device have the CPU's blocks and noise, so that only rounding sets the two apart."""
    with (
        mock.patch.object(gaussian_noise, "keeps_whole_seeds", lambda device: False),
        mock.patch.object(training, "block_size", lambda job, execution: job.block_size),
    ):
        yield


def assert_close(found, expected):
    """Two-point slopes magnify rounding a thousandfold. Other noise would be 100 times this."""
    np.testing.assert_allclose(found.scores, expected.scores, 0, 0.01 * expected.scores.std())
    np.testing.assert_array_equal(found.member, expected.member)


def assert_distinct(scores, count):
    """No part was repeated. Among thousands of single-precision scores a few agree by chance."""
    assert len(scores) == count and len(set(scores)) >= 0.99 * count


def assert_as_on_the_cpu(recipe, settings=None, on_cpu=False, **supplied):
    expected = run(recipe, settings, out="cpu", **supplied)
    for float64 in (True, False):
        device, out = stand_in.install(float64), f"float64-{float64}"
        with with_the_cpus_noise():
            run(recipe, settings, device=device, out=out, **supplied)
        assert_close(stored := dpaudit.report(out), expected)
        fell_back = any("trained on the CPU" in words for words in stored.warnings)
        assert fell_back == (on_cpu and not float64) == (stand_in.state.kernels < 50)


@pytest.mark.slow_except("dp-sgd")
@pytest.mark.parametrize("name", ["default", *MECHANISMS, *ADVERSARIES])
@on_device
def test_every_starter_recipe_gives_the_cpus_scores(name):
    Path("starter.toml").write_text(dpaudit.init(name))
    np.save("gradients.npy", np.random.default_rng(0).normal(size=(4, 2410)))
    assert_as_on_the_cpu("starter.toml", SMALL, on_cpu=name in IN_FLOAT64)


VARIANTS = {
    "poisson": {"mechanism.sampling": "poisson", "mechanism.adjacency": "replace-one"},
    "many canaries": {"adversary.canaries": 256},
    "cnn": {"task.model": "cnn", "adversary.name": "mislabelled"},
    "lira": {"adversary": {"name": "blank", "score": "lira", "shadows": 8}},
    "classifier": {"adversary": {"name": "blank", "score": "classifier", "shadows": 8}},
    "pazo-s": {"mechanism.name": "pazo", "mechanism.variant": "select", "adversary.name": "replay"}
    | {"task.public_share": 0.1, "adversary.iterations": 2},
    "b-min-sep": {"mechanism": {"sampling": "b-min-sep", "strategy": "bsr"}, "delta": 0.01},
    "transformer": {"task": {"model": "transformer", "hidden": [16]}},
    "dpzero on a language model": {"mechanism": {"name": "dpzero", "batch_size": 4}}
    | {"task": {"data": "python-docs", "model": "transformer", "hidden": [16]}},
    "own mechanism": {"mechanism.name": OWN_MECHANISM},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
@on_device
def test_other_recipes_give_the_cpus_scores(name):
    assert_as_on_the_cpu(NOISY, VARIANTS[name])


@on_device
def test_noisy_zogd_on_a_network_gives_the_cpus_scores():
    mechanism = {"name": "noisy-zogd", "directions": 3, "smoothing": 0.01, "learning_rate": 1.0}
    assert_as_on_the_cpu(SMALL, {"task.records": 64, "mechanism": mechanism})


@on_device
def test_the_default_audit_is_tight_with_the_devices_own_noise():
    device = stand_in.install(float64=False)
    result = run(NOISY, {"models": 2000}, device=device)  # Its true mu is 1.
    assert gaussian_noise.keeps_whole_seeds(device) and stand_in.state.kernels > 100
    assert result.verdict == "consistent" and result.mu_lower > 0.75 and sure(result).mu_lower < 1


@pytest.mark.parametrize("name", ["resnet", "transformer"])
@on_device
def test_a_users_model_loss_data_and_gradient_may_live_on_the_device(name):
    def audit(home, device):
        torch.manual_seed(0)
        model = (ResNet() if name == "resnet" else Transformer(10, 4, 8, tied=True)).to(home)
        inputs = torch.rand(16, 1, 8, 8) if name == "resnet" else torch.randint(10, (16, 4))
        gradient = torch.randn(sum(p.numel() for p in model.parameters())).to(home)
        weight, data = torch.rand(10).to(home), (inputs.to(home), torch.arange(16).to(home) % 10)

        def loss(outputs, targets):
            return nn.functional.cross_entropy(outputs * weight, targets)

        supplied = {"model": model, "data": data, "loss": loss, "adversary": gradient}
        return run(NOISY, {"mechanism.batch_size": 8}, device=device, out=str(home), **supplied)

    device = stand_in.install(float64=False)
    with with_the_cpus_noise():
        assert_close(audit(device, device), audit("cpu", "cpu"))


@on_device
def test_a_users_adversary_need_not_know_of_devices():
    def adversary(setup):
        def records(step):
            return crafted(torch.eye(1, len(setup.start)) * 8, "add-remove")

        def attack(release):
            return (setup.start - release.parameters).double().numpy()[:, 0]

        return Strategy(Canary(records), attack, "A canary on the first parameter.")

    assert_as_on_the_cpu(NOISY, adversary=adversary)


@on_device
def test_dropout_on_the_device_is_seeded_and_the_callers_generator_is_kept():
    device, model = stand_in.install(), nn.Sequential(nn.Dropout(), nn.Linear(64, 10))
    settings, scores = {"adversary.name": "mislabelled"}, []
    for out in "ab":
        torch.manual_seed(ord(out))
        state = torch.standin.get_rng_state()
        scores.append(run(NOISY, settings, model=model, device=device, out=out).scores)
        assert torch.standin.get_rng_state().equal(state)
    np.testing.assert_array_equal(*scores)


@on_device
def test_the_device_may_be_torchs_default():
    device = stand_in.install()
    expected = run(NOISY, device=device, out="a")
    with device:
        assert_close(run(NOISY, device=device, out="b"), expected)
        assert not torch.ones(1).is_cpu


@on_device
def test_a_sweep_and_an_anytime_audit_that_grows():
    device = stand_in.install()
    sweep = NOISY | {"sweep": {"mechanism.steps": [2, 3]}}
    with with_the_cpus_noise():
        there, here = (run(sweep, device=one, out=str(one)) for one in (device, "cpu"))
    for points in zip(there.points, here.points, strict=True):
        assert_close(*points)
    first, longer = (
        run(NOISY, {"anytime": True, "models": models}, device=device, out="anytime")
        for models in (250, 500)
    )
    assert_distinct(longer.scores, 500)
    np.testing.assert_array_equal(longer.scores[:250], first.scores)


def loss(outputs, targets):
    return nn.functional.cross_entropy(outputs, targets)


def blocks_in(folder):
    return sorted(Path(folder).glob("blocks/*.npz"))


@on_device
def test_after_running_out_of_memory_it_trains_fewer_models_at_once():
    device, before = stand_in.install(), stand_in.state.used
    roomy = run(NOISY, {"models": 1000}, device=device, out="roomy")
    stand_in.install(limit=before + (stand_in.state.peak - before) // 5)
    tight = run(NOISY, {"models": 1000}, device=device, out="tight")
    assert 2 <= stand_in.state.refusals <= 4
    np.testing.assert_array_equal(tight.member, roomy.member)
    assert_distinct(np.append(tight.scores, roomy.scores), 2000)
    for world in (tight.member, ~tight.member):  # Five standard errors.
        ours, theirs = tight.scores[world], roomy.scores[world]
        assert abs(ours.mean() - theirs.mean()) < 5 * theirs.std() * math.sqrt(2 / world.sum())
        assert abs(ours.std() / theirs.std() - 1) < 5 / math.sqrt(world.sum())


@on_device
def test_a_lack_of_memory_inside_the_users_code_or_in_mpss_words_also_shrinks_the_block():
    class Hungry(Mechanism):
        def update(self, step):
            if not step.parameters.is_cpu and len(step.parameters) > 5:
                raise RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")
            return step.parameters - step.clipped_sum(self.clip) - step.noise(2 * self.clip)

    assert_distinct(run(NOISY, mechanism=Hungry, device=stand_in.install()).scores, 16)


@on_device
def test_an_audit_that_failed_for_memory_resumes_with_less_than_it_planned_for():
    device = stand_in.install(limit=stand_in.state.used + 1000)
    with pytest.raises(AuditError, match="ran out of memory"):
        run(NOISY, {"models": 200}, device=device, out="a")
    assert json.loads(Path("a/audit.json").read_text())["block_size"] == 256
    stand_in.install(limit=stand_in.state.used + (4 << 20))
    assert_distinct(run(NOISY, {"models": 200}, device=device, out="a").scores, 200)
    assert stand_in.state.refusals


@pytest.mark.parametrize("then", ["less memory", "the CPU"])
@on_device
def test_an_audit_of_the_users_code_resumes_anywhere_and_still_knows_other_code(then):
    def audit(scale=1.0, **options):
        def steady(outputs, targets):  # The fingerprint is taken near the start, where it is alike.
            return loss(outputs, targets) + (scale - 1) * (outputs.abs() - 1).relu().sum()

        settings = {"models": 96, "mechanism.learning_rate": 20.0, "adversary.name": "mislabelled"}
        return run(NOISY, settings, loss=steady, out="a", **options)

    device, before = stand_in.install(), stand_in.state.used
    with mock.patch.object(training, "block_size", lambda job, execution: 32):
        whole = audit(device=device)
    blocks_in("a")[1].unlink()
    stand_in.install(limit=(before + stand_in.state.peak) // 2)
    device = "cpu" if then == "the CPU" else device
    with pytest.raises(AuditError, match="a stored block does not repeat"):
        audit(2.0, device=device)
    resumed = audit(device=device)
    assert len(blocks_in("a")) == 3 and bool(stand_in.state.refusals) == (then == "less memory")
    np.testing.assert_array_equal(resumed.member, whole.member)
    np.testing.assert_array_equal(resumed.scores == whole.scores, np.arange(96) // 32 != 1)


@on_device
def test_an_audit_of_the_users_code_begun_on_the_cpu_resumes_on_the_device():
    whole = run(NOISY, {"models": 300}, loss=loss, out="a")
    blocks_in("a")[-1].unlink()
    resumed = run(NOISY, {"models": 300}, loss=loss, out="a", device=stand_in.install())
    np.testing.assert_array_equal(resumed.scores == whole.scores, np.arange(300) < 256)


def trained(model, dataset, steps=30):
    inputs, targets = next(iter(DataLoader(dataset, len(dataset))))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model(inputs), targets).backward()
        optimizer.step()
    return model


def classifier_and_records(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 4)).to(device)
    return model, TensorDataset(torch.rand(100, 30).to(device), torch.randint(4, (100,)).to(device))


@pytest.mark.parametrize("kind", ["mislabelled", "blank", "gradient", "gauge"])
@on_device
def test_planting_and_auditing_a_module_on_the_device(kind):
    model, data = classifier_and_records(stand_in.install(float64=False))
    claim = {"noise_multiplier": 2.0, "sample_rate": 0.1, "steps": 50}
    options = {"gradient": {"model": model}, "gauge": {"model": model, **claim}}.get(kind, {})
    trained(model, dpaudit.plant(data, "secret.npz", kind, 60, seed=0, **options))
    torch.save(model.state_dict(), "model.pt")
    there = dpaudit.audit_checkpoint("secret.npz", model, **claim, out="a")
    saved = dpaudit.audit_checkpoint("secret.npz", "model.pt", model, **claim)
    assert not next(model.parameters()).is_cpu
    here = dpaudit.audit_checkpoint("secret.npz", model.cpu(), **claim)
    for result in (there, saved):
        assert result.verdict == here.verdict and result.gauge == here.gauge
        np.testing.assert_allclose(result.scores, here.scores, atol=1e-5)
    assert here.verdict == "violated" if kind == "gauge" else here.auc > 0.7


@on_device
def test_membership_of_a_module_on_the_device():
    model, data = classifier_and_records(stand_in.install(float64=False))
    members, others = TensorDataset(*data[:50]), TensorDataset(*data[50:])
    there = dpaudit.audit_membership(trained(model, members), members, others, out="a")
    here = dpaudit.audit_membership(model.cpu(), members, others)
    np.testing.assert_allclose(there.scores, here.scores, atol=1e-5)
    assert there.auc > 0.7
