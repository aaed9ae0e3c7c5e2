"""Audits of a mechanism that the user wrote."""

import functools
import math
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, cli, cli_json, sets

import dpaudit
from dpaudit import AuditError
from dpaudit.core.profiles import GaussianProfile
from dpaudit.extend import GaussianEvent, Mechanism
from dpaudit.testing import assert_mechanism

FLAT = {"models": 3000, "task.data": "flat", "mechanism.steps": 4}


class Plain(Mechanism):
    """DP-SGD that claims nothing."""

    def update(self, step):
        total = step.noise(self.noise_multiplier * self.clip) + step.clipped_sum(self.clip)
        return step.parameters - 0.1 / step.batch_size * total


class Declared(Plain):
    def privacy_event(self, task):
        return self.gaussian_steps(task)


class Accounted(Plain):
    optimism: float = 1.0

    def accountant(self, task, delta):
        mu = math.sqrt(self.steps) / self.noise_multiplier / self.optimism
        return GaussianProfile(mu).epsilon(delta)


@pytest.mark.parametrize("sampling", ["fixed", "poisson", "shuffle"])
def test_a_plug_in_trains_as_the_built_in_one_does(audit, sampling):
    settings = {"models": 40, "mechanism.sampling": sampling}
    ours, built_in = audit(settings, mechanism=Declared), audit(settings)
    np.testing.assert_allclose(ours.scores, built_in.scores, atol=1e-6)
    assert ours.epsilon_upper == built_in.epsilon_upper and "only if its code" in str(ours.warnings)


def test_an_own_accountant_is_a_claim_and_never_a_bound(audit):
    right, wrong = (
        audit(None, FLAT, mechanism=Accounted(epsilon=4.0, optimism=optimism))
        for optimism in (1, 1.6)
    )
    assert (right.verdict, wrong.verdict) == ("consistent", "violated")
    assert right.epsilon_upper is None and not right.upper_bounds
    assert (
        right.claim.epsilon == pytest.approx(4, rel=1e-3) and "own acc" in right.claim.description
    )


def test_one_epsilon_or_no_claim_at_all():
    options = {"workers": 1, "progress": False}
    silent = dpaudit.run(FLAT, mechanism=Plain(noise_multiplier=1.0), **options)
    assert silent.verdict is None and silent.epsilon_lower > 1 and silent.report.exists()
    assert silent.report.parent.parent == Path("dpaudit-out")
    claiming = Plain(noise_multiplier=1.0, claimed_epsilon=1.0)
    assert dpaudit.run(FLAT, mechanism=claiming, **options).verdict == "violated"
    with pytest.raises(AuditError, match="no accountant"):
        dpaudit.run(FLAT, mechanism=Plain(epsilon=1.0))


def test_a_plug_in_cannot_sidestep_its_claim_or_its_interface(audit):
    class Peeking(Declared):
        def train(self, block):
            return super().train(block)

    with pytest.raises(AuditError, match="overrides `train`"):
        audit(mechanism=Peeking)
    with pytest.raises(AuditError, match=r"claim\.steps: .* claimed_epsilon"):
        audit({"claim.steps": 2}, mechanism=Declared(claimed_epsilon=1.0))
    observed = audit({"claim.threat_model": "final-model"}, mechanism=Declared(claimed_epsilon=1.0))
    assert observed.claim.epsilon == 1


@pytest.mark.slow
def test_the_example_runs_again_and_a_change_of_its_code_is_another_audit():
    for name in ("own-mechanism.toml", "own_mechanism.py"):
        shutil.copy(ROOT / "attacks" / name, name)
    small = sets({"models": 600, "mechanism.steps": 6})
    _, first = cli_json("run", "own-mechanism.toml", *small, "--out", "a", "--workers", 2)
    options = {"workers": 1, "progress": False}
    words = shlex.split(first["command"])[3::2]
    again = dpaudit.run(None, dict(map(dpaudit.recipes.loading.parse_override, words)), **options)
    assert again.auc == first["auc"] == dpaudit.run("a/recipe.toml", out="a", **options).auc
    code = Path("own_mechanism.py").read_text()
    Path("own_mechanism.py").write_text(
        code.replace("step.noise(", "step.noise((step.index < 5) * ")
    )
    with pytest.raises(AuditError, match="different audit"):
        dpaudit.run("a/recipe.toml", out="a", **options)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda step: 1 / 0, "update failed:.*ZeroDivisionError"),
        (lambda step: step.parameters[0], r"update returned the shape \(20,\)"),
        (lambda step: None, "update returned NoneType"),
        (lambda step: step.clipped_sum(1, at=step.parameters[0]), "at: expected"),
        (lambda step: step.noise(1) + step.clipped_sum(1).mean(0), "mixes the models"),
        (lambda step: step.parameters + torch.randn(20), "same noise to all"),
        (lambda step: step.noise(1) + torch.randn(20) * 2 * (step.index == 3), "same noise to all"),
        (lambda step: step.parameters + np.random.default_rng().normal(), "with the same seed"),
    ],
)
def test_a_faulty_plug_in_is_named(audit, body, message):
    class Faulty(Declared):
        def update(self, step):
            return body(step)

    with pytest.raises(AuditError, match=f"(?s)^mechanism.name: Faulty.*{message}"):
        audit(None, FLAT, mechanism=Faulty)


def test_a_subclasss_defaults_and_derived_values_follow_the_users_settings(audit):
    class Derived(Declared):
        epsilon: float | None = 4.0
        limit: float | None = 1.0

        @functools.cached_property
        def noise_now(self):
            return self.noise_multiplier

        def privacy_event(self, task):
            return GaussianEvent(self.noise_now, self.steps)

    assert audit(None, FLAT, mechanism=Derived).epsilon_upper == pytest.approx(4, rel=1e-3)
    assert audit(None, FLAT, mechanism=Derived(noise_multiplier=0.5)).epsilon_upper > 20
    with pytest.raises(AuditError, match="cannot hold None"):
        audit(None, FLAT, mechanism=Derived(limit=None))
    with pytest.raises(AuditError, match=r"mechanism\.sampling: say which"):
        audit({"mechanism.sample_rate": 0.01}, FLAT, mechanism=Accounted)


def test_a_sweep_of_changed_code_gets_a_new_folder(audit):
    def swept(rate):
        class Scaled(Declared):
            def update(self, step):
                return step.parameters + rate * step.noise(1)

        return audit({"sweep.seed": [0], "models": 20}, FLAT, mechanism=Scaled).points[0].scores

    assert np.allclose(2 * swept(1), swept(2))


def test_a_class_of_another_kind_gives_status_2():
    Path("mine.py").write_text("class Mine: pass\n")
    done = cli("run", "--set", "mechanism.name=mine.py:Mine")
    assert done.returncode == 2 and "mine.py:Mine is no subclass" in done.stderr


def test_the_public_contract_test():
    class Noiseless(Declared):
        def update(self, step):
            return step.parameters - step.clipped_sum(self.clip)

    class Normalised(Accounted):
        def update(self, step):
            total = step.scaled_sum(lambda norms: self.clip / (norms + 1e-3))
            return step.parameters - total - step.noise(self.noise_multiplier * self.clip)

    assert assert_mechanism(Normalised).verdict == "consistent"
    with pytest.raises(AssertionError, match=r"^violated at its own noise"):
        assert_mechanism(Noiseless)
