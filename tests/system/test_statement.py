"""One statement from a script's check and the gauge of the LoRA adapter that it saved."""

import hashlib
import json
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml
from helpers import ROOT, cli, fresh_cli, gaussians

import dpaudit
from dpaudit import AuditError
from dpaudit.reports.statement import doubts
from dpaudit.results import store
from dpaudit.verdicts.evidence import PREMISES

HOSTILE = "<script>x</script> | [a](https://b.example) *c*\n# d \x01"
CLAIM = {"noise_multiplier": 0.8, "sample_rate": 0.02, "steps": 50}
REGISTRY = {  # The required fields of OpenDP's schema, and then its optional ones that we fill.
    "": ({"status", "registry_authors", "tier", "deployment"}, set()),
    "deployment": (
        {"name", "data_curator", "description", "intended_use", "publication_date"}
        | {"data_product_type", "data_product_region"},
        {"dp_flavor", "privacy_loss", "accounting", "implementation", "additional_information"},
    ),
    "dp_flavor": ({"name", "data_domain", "unprotected_quantities"}, set()),
    "privacy_loss": (
        {"privacy_unit", "privacy_parameters"},
        {"privacy_unit_description", "privacy_parameters_description"},
    ),
    "accounting": ({"post_processing", "composition"}, set()),
    "implementation": (
        {"pre_processing_eda_hyperparameter_tuning", "mechanisms", "justification"},
        set(),
    ),
}


def audited(folder):
    shutil.copy(ROOT / "examples/lora_with_gauge.py", folder / "train.py")
    who = ["-c", "user.name=x", "-c", "user.email=x@example.org"]
    for words in (["init"], ["add", "train.py"], [*who, "commit", "-m", "x"]):
        subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True)
    checked = fresh_cli("check", "train.py", "--keep", "--out", "script", cwd=folder)
    assert checked.returncode == 0, checked.stdout + checked.stderr
    dpaudit.audit_checkpoint(
        folder / "secret.npz", folder / "adapter", out=folder / "gauge", **CLAIM
    )


@pytest.mark.slow
def test_a_script_check_and_its_gauge_in_every_format(tmp_path):
    audited(tmp_path)
    Path("model.toml").write_text(f"name = {json.dumps(HOSTILE)}\npublication_date = 2027-01-15")
    found = dpaudit.statement("script", "gauge")
    assert (
        found.verdict == "consistent"
        and "adapter_model" in found.title
        and "train.py" in found.title
    )
    digest = hashlib.sha256(Path("adapter/adapter_model.safetensors").read_bytes()).hexdigest()
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    measured = {one.name: one.value for one in found.entries if one.basis == "measured"}
    assert digest in measured["Model's SHA-256"] and measured["Code's commit"] == commit
    assert "secret.npz" not in measured["Model's SHA-256"]
    assert f"some {dpaudit.report('gauge').gauge.records:,} times" not in " ".join(found.findings)
    assert "peft" in measured["Libraries"] and int(measured["Records"].replace(",", "")) > 1000
    account = dpaudit.account(**CLAIM)
    assert float(found.entry("Mu").value) == pytest.approx(account.mu_upper, abs=2e-3)
    assert [found.entry(name).basis for name in ("Epsilon", "Data")] == ["declared", "unknown"]
    covered = {one.name: one.audits for one in found.premises}
    assert covered["noise"] == ["script check (script)", "gauge (gauge)"]
    assert covered["preprocessing"] == [] and "(preprocessing)" in " ".join(found.not_protected)
    assert dpaudit.statement("script", "gauge", require="preprocessing").verdict == "inconclusive"
    assert (
        dpaudit.statement("script", "gauge", declare={"commit": "0000"}).verdict == "inconclusive"
    )

    def printed(*words):
        done = cli("report", "script", "gauge", *words)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert (
        "Privacy statement" in printed()
        and digest in Path("dpaudit-out/report/report.html").read_text()
    )
    hostile = dpaudit.statement("script", "gauge", declare="model.toml")
    assert "<script>" not in hostile.to_html()
    heading = printed("--format", "markdown", "--declare", "model.toml").splitlines()[0]
    assert r"\<script\>x\</script\> \| \[a\](https\://b.example) \*c\* \# d" in heading
    suite = ElementTree.fromstring(hostile.to_junit())[0]
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == [
        "10",
        "0",
        "0",
        "1",
    ]
    record = yaml.safe_load(written := hostile.to_opendp())
    assert record == json.loads(written)
    parts = {"": record, "deployment": record["deployment"], **record["deployment"]}
    for name, (required, optional) in REGISTRY.items():
        assert set(parts[name]) == required | optional
    assert parts["privacy_loss"]["privacy_parameters"] == {"epsilon": found.epsilon, "delta": 1e-5}
    assert parts["publication_date"] == "2027-01-15"

    kept = json.loads(Path("gauge/result.json").read_text())
    Path("gauge/result.json").write_text(json.dumps(kept | {"weights": {"other": "00"}}))
    assert "different weights" in dpaudit.statement("script", "gauge").cause


@pytest.mark.parametrize(
    ("other", "is_same"),
    [
        ({"copy/a.bin": "1", "copy/b.bin": "2"}, True),
        ({"renamed.bin": "1"}, True),
        ({"early/a.bin": "3", "last/a.bin": "1", "last/b.bin": "2"}, True),
        ({"tuned/a.bin": "1", "tuned/b.bin": "4"}, False),
        ({"c.bin": "5"}, False),
    ],
)
def test_a_shared_shard_does_not_make_two_models_one(other, is_same):
    assert doubts.are_one_model({"model/a.bin": "1", "model/b.bin": "2"}, other) == is_same


def stored(name, route, **fields):
    """A passing audit's folder, with some of its fields changed."""
    path = Path(shutil.copytree(ROOT / "tests/stored/release-2/check-script", name), "result.json")
    result = json.loads(store.load(path.parent).result.to_json()) | {"route": route, "auc": None}
    claim = {"kind": "curve", "epsilon": 2.0, "description": "", "noise_multiplier": 1.0}
    result |= {"verdict": "consistent", "claim": claim, "epsilon_upper": 2.0, "premises": {}}
    result |= {"apparent_noise_interval": [0.9, 1.1], "witness": None, "p_value": None}
    path.write_text(json.dumps(result | {"code": None, "hashes": {}} | fields))
    return name


NO_CLAIM = {"claim": None, "verdict": None}
KEPT = {"weights": {"model.pt": "1", "release.pt": "2"}, "code": "a.py", "hashes": {"a.py": "a"}}


@pytest.mark.parametrize(
    ("first", "others", "cause"),
    [
        (KEPT, [{"weights": {"model.pt": "1"}}, {"weights": {"release.pt": "2"}}], None),
        (KEPT | {"commit": "1f"}, [{"commit": "2e"}], "different commits"),
        (KEPT, [{"code": "b.py", "hashes": {"b.py": "b"}}], "different code"),
        ({}, [NO_CLAIM | {"weights": {"model.pt": "1"}}], "No audit tested the claim on the"),
        (KEPT, [NO_CLAIM | {"epsilon_upper": 12.0}], "an epsilon of 12.000"),
        (KEPT, [NO_CLAIM | {"epsilon_upper": 2.02}], "an epsilon of 2.020"),
        (KEPT, [NO_CLAIM | {"premises": {"noise": "fails"}}], "a premise that does not hold"),
        (KEPT, [NO_CLAIM | {"apparent_noise_interval": [0.3, 0.4]}], "multiplier of at most 0.4"),
        (KEPT, [NO_CLAIM | {"canaries": 1, "epsilon_lower": 4.8}], "epsilon of at least 4.8"),
    ],
)
def test_audits_that_each_pass_may_not_support_one_claim(first, others, cause):
    audits = [stored(str(i), "inspections", **one) for i, one in enumerate([*others, first])]
    found = dpaudit.statement(*audits)
    assert found.verdict == ("inconclusive" if cause else "consistent")
    assert (cause or "") in (found.cause or "")


def test_another_check_does_not_vouch_for_the_kept_run():
    kept = stored(
        "kept", "inspections", **KEPT, records=700, premises={"preprocessing": "not-checked"}
    )
    other = stored("other", "inspections", records=500, premises={"preprocessing": "holds"})
    found = dpaudit.statement(kept, other, require="preprocessing")
    assert found.verdict == "inconclusive" and found.entry("Records").value == "700"


def test_every_format_says_that_a_check_may_be_of_another_run():
    code, weights = stored("code", "inspections"), {"weights": {"model.pt": "1"}}
    found = dpaudit.statement(code, stored("model", "canaries", kind="checkpoint", **weights))
    for text in (found.to_html(), found.to_markdown(), found.to_junit(), found.to_opendp()):
        assert "come from the same training" in text and "which may be another" in text


def test_a_violation_and_a_conflict_reach_the_statement():
    for name, mu, epsilon in (("good", 1, 4.4), ("other", 1, 4.9), ("bad", 5, 4.4)):
        dpaudit.estimate(*gaussians(0, 9000, mu), epsilon=epsilon, out=name)
    assert "different claims" in dpaudit.statement("good", "other").cause
    done = cli("report", "good", "bad", "--format", "junit")
    assert done.returncode == 1 and ElementTree.fromstring(done.stdout)[0].get("failures") == "2"
    assert "p-value is 1," not in str(dpaudit.report("good", "bad"))


@pytest.mark.parametrize("name", ["release-1", "release-2"])
def test_what_earlier_releases_stored_has_a_statement(name):
    for path in (ROOT / "tests/stored" / name).glob("*/result.json"):
        if {"points", "accountant"} & json.loads(path.read_text()).keys():
            with pytest.raises(AuditError, match="about one model"):
                dpaudit.statement(path.parent)
        else:
            found = dpaudit.statement(path.parent)
            assert found.entry("Code's commit").basis == "unknown" and json.loads(found.to_opendp())


def test_every_route_has_the_premises_and_takes_require(audit):
    claim = {"noise_multiplier": 1.0, "sample_rate": 1.0, "steps": 1}
    flat = {"task.data": "flat", "models": 2000, "mechanism.noise_multiplier": 1.0}
    routes = (
        lambda **k: dpaudit.estimate(*gaussians(0, 2000), **claim, **k),
        lambda **k: audit(flat, **k),
    )
    for route in routes:
        plain, strict = route(), route(require="sampling")
        assert tuple(plain.premises) == PREMISES and plain.premises["sampling"] == "not-checked"
        assert (plain.verdict, strict.verdict) == ("consistent", "inconclusive")
    assert strict.command.endswith("--require sampling")


@pytest.mark.parametrize(
    ("call", "file", "route"),
    [
        (dpaudit.run, "train.py", "dpaudit check"),
        (dpaudit.check, "audit.toml", "dpaudit run"),
        (dpaudit.check, "model.pt", "dpaudit membership"),
        (dpaudit.check, "scores.csv", "dpaudit estimate"),
        (lambda file: dpaudit.estimate(file=file), "train.py", "dpaudit check"),
        (lambda file: dpaudit.audit_checkpoint(file, file), "model.pt", "dpaudit membership"),
    ],
)
def test_the_wrong_route_names_the_right_one(call, file, route):
    Path(file).write_text("x = 1")
    with pytest.raises(AuditError, match=route):
        call(file)


def test_a_manifest_may_be_named_like_weights_and_a_folder_is_none():
    import torch

    model, records = torch.nn.Linear(64, 2), [(torch.ones(64), 0)] * 1000
    claim = {"noise_multiplier": 1.0, "sample_rate": 0.1, "steps": 100}
    dpaudit.plant(records, "secret.pt", "gauge", model=model, **claim)
    torch.save(model.state_dict(), "model.pt")
    result = dpaudit.audit_checkpoint("secret.pt", "model.pt", **claim)
    assert list(result.weights) == ["model.pt"] and "secret.pt" in result.hashes
    for wrong in ("model.pt", "."):
        with pytest.raises(AuditError, match="dpaudit membership"):
            dpaudit.audit_checkpoint(wrong, "model.pt", **claim)
