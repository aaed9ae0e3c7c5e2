"""The audit of one model that was trained with planted canaries."""

from pathlib import Path

from dpaudit.canaries.manifest import Manifest
from dpaudit.estimators.samples import ManyCanaries
from dpaudit.one_run.kinds import KINDS
from dpaudit.one_run.scoring import Checkpoint, nan_findings
from dpaudit.results import provenance, store
from dpaudit.results.audit import Audit
from dpaudit.results.provenance import Provenance
from dpaudit.verdicts.claim import ClaimSettings
from dpaudit.verdicts.evidence import ONE_RUN_ASSUMPTION, Evidence, Test, nan_lowest
from dpaudit.verdicts.judge import judge


def conduct(
    path: store.Place, trained: Checkpoint, claimed: ClaimSettings, out: store.Place | None
) -> Audit:
    """Score the canaries of the manifest at `path` under the trained model, and judge them."""
    manifest = Manifest.load(Path(path))
    kind = KINDS[manifest.settings["kind"]]
    scores = kind.score(manifest, trained)
    sample = ManyCanaries(nan_lowest(scores)[None], manifest.member[None])
    words = (
        f"The model was trained once, on data with {len(scores):,} possible {kind.name} canaries."
    )
    evidence = Evidence(
        [Test(sample, sample.scores, sample.member)],
        "final-model",
        "add-remove",
        [words, ONE_RUN_ASSUMPTION],
        findings=nan_findings(scores),
        upper=claimed.upper,
        estimates=kind.estimates(sample, claimed),
    )
    options = {"model": trained.model, "reference": trained.reference, **claimed.model_dump()}
    command = provenance.call("checkpoint", [path, trained.weights], options)
    origin = Provenance(command, provenance.versions("torch"))
    return store.save_scored(judge(evidence, claimed.claim, claimed, origin), out)
