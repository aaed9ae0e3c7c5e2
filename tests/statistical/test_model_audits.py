"""Audits of the architectures that users bring."""

import pytest
import torch
from helpers import standard_error, sure
from networks import ResNet, Transformer

from dpaudit.estimators.auc import separation
from dpaudit.tasks import models


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (lambda: models.cnn((1, 8, 8), 10, [8]), torch.rand(64, 1, 8, 8)),
        (ResNet, torch.rand(64, 1, 8, 8)),
        (lambda: Transformer(10, 4, 8), torch.arange(256).view(64, 4) % 10),
    ],
    ids=["cnn", "resnet", "transformer"],
)
def test_real_models_audit_correctly(audit, make, inputs):
    """A quarter of the claimed noise is caught, and the bound stays under the true mu."""
    torch.manual_seed(0)
    settings = {"models": 1000, "mechanism.batch_size": 8, "claim.noise_multiplier": 8.0}
    result = audit(settings, model=make(), data=(inputs, torch.arange(64) % 10))
    assert result.verdict == "violated" and not result.warnings
    mu, error = separation(result.auc), standard_error(1.0, 1000)
    assert mu == pytest.approx(1, abs=3.5 * error)
    assert result.mu_lower > mu - 2.2 * error and sure(result).mu_lower < 1
