"""Training off the CPU. The tests on CUDA need a GPU; those on the stand-in run anywhere."""

import numpy as np
import pytest
import stand_in
import torch
from helpers import sure
from networks import ResNet, Transformer
from on_device import on_device

from dpaudit import AuditError
from dpaudit.core.training import Clipping
from dpaudit.engine import gaussian_noise, precision
from dpaudit.engine.dispatch import stack
from dpaudit.execution import devices
from dpaudit.tasks import models

MODELS = {
    "mlp": lambda: (models.mlp((64,), 10, [8]), torch.rand(8, 64)),
    "cnn": lambda: (models.cnn((1, 8, 8), 10, [8]), torch.rand(8, 1, 8, 8)),
    "resnet": lambda: (ResNet(), torch.rand(8, 1, 8, 8)),
    "transformer": lambda: (Transformer(10, 4, 8, tied=True), torch.randint(10, (8, 4))),
}


def assert_gradients_are_the_cpus(name, device):
    torch.manual_seed(0)
    (module, inputs), targets = MODELS[name](), torch.arange(8)
    network, _ = stack(module, inputs, targets)
    parameters = network.layout.flatten(module).repeat(3, 1)
    here = network, parameters, inputs, targets, torch.zeros_like(parameters)
    for network, *arguments, total in (there := devices.moved(here, device), here):
        network.add_gradients(*arguments, Clipping(0.5, np.ones((3, 8))), total)
    assert not there[-1].is_cpu
    torch.testing.assert_close(there[-1].cpu(), here[-1], rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
@on_device
def test_gradients_on_the_stand_in(name):
    assert_gradients_are_the_cpus(name, stand_in.install(float64=False))


@pytest.mark.cuda
@pytest.mark.parametrize("name", MODELS)
def test_gradients_on_a_gpu(name):
    assert_gradients_are_the_cpus(name, "cuda")


def test_a_generator_that_drops_part_of_its_seed_draws_no_noise():
    assert not gaussian_noise.keeps_whole_seeds(torch.device("cpu"))


def test_a_block_fits_the_memory():
    assert devices.block_size(10**6, 5000, 8 << 30) == 64
    assert devices.block_size(100, 2000, 8 << 30) == 2048
    with pytest.raises(AuditError, match="does not fit"):
        devices.block_size(10**9, 5000, 8 << 30)
    assert devices.block_size(10**6, 5000, 8 << 30, sharers=4) == 16
    with pytest.raises(AuditError, match="32 of Dask's threads"):
        devices.block_size(100, 5000, 8 << 30, sharers=32)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_callers_low_precision_is_set_aside_and_restored(audit, device):
    def settings():
        cuda, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        return torch.get_float32_matmul_precision(), cuda.allow_tf32, cudnn.allow_tf32

    def loss(outputs, targets):
        seen.add(settings())
        return torch.nn.functional.cross_entropy(outputs, targets)

    seen = set()
    exact = audit(loss=loss, device=device).scores
    seen.clear()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device, torch.bfloat16):
            scores = audit(loss=loss, device=device).scores
        assert settings() == ("medium", True, True)
    finally:
        torch.set_float32_matmul_precision("highest")
    np.testing.assert_array_equal(scores, exact)
    assert seen == {("highest", False, False)} or device == "cuda"  # There it is a copy's.


def test_a_device_that_rounds_its_products_is_refused(monkeypatch):
    precision.require_full("cpu")
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: a.half().float().mm(b))
    with pytest.raises(AuditError, match="less than single precision"):
        precision.require_full("cpu")


@pytest.mark.parametrize("device", ["gpu", "cuda:x", "cuda:99", "mps:99", "meta", "hpu"])
def test_a_missing_device_is_named(audit, device):
    with pytest.raises(AuditError, match=r"^device: "):
        audit(device=device)


@pytest.mark.cuda
def test_noise_on_a_gpu_is_fresh_and_of_the_stated_size():
    rng, like = np.random.default_rng(0), torch.zeros(1, device="cuda")
    first, second = (gaussian_noise.normal(rng, (10**6,), like, 3.0) for _ in range(2))
    assert abs(first.std() - 3) < 0.01 and abs((first * second).mean()) < 0.04


@pytest.mark.cuda
def test_an_audit_on_a_gpu_is_tight(audit):
    result = audit({"models": 5000}, device="cuda")
    assert result.verdict == "consistent" and result.mu_lower > 0.85 and sure(result).mu_lower < 1
