"""The audit of one model that was trained with planted canaries."""

from pathlib import Path

from dpaudit.checkpoints import kinds
from dpaudit.checkpoints.manifest import Manifest
from dpaudit.checkpoints.scoring import Checkpoint, require_share
from dpaudit.results import provenance, store
from dpaudit.results.audit import Audit
from dpaudit.results.provenance import Provenance
from dpaudit.verdicts.claim import ClaimSettings
from dpaudit.verdicts.judge import judge


def conduct(
    path: store.Place, trained: Checkpoint, claimed: ClaimSettings, out: store.Place | None
) -> Audit:
    """Read the canaries of the manifest at `path` from the trained model, and judge them."""
    require_share(trained.clip_share)
    manifest = Manifest.load(Path(path))
    evidence = kinds.named(manifest.settings["kind"]).evidence(manifest, trained, claimed)
    options = {"model": trained.model, "reference": trained.reference, **claimed.model_dump()}
    options |= {"clip_share": trained.clip_share, "schedule": trained.schedule}
    command = None  # A list of learning rates has no flag.
    if isinstance(trained.schedule, str | None):
        command = provenance.call("checkpoint", [path, trained.weights], options)
    hashes = provenance.hashes(trained.weights, trained.model, trained.reference, path)
    origin = Provenance("checkpoint", command, provenance.versions("torch"), hashes)
    return store.save_scored(judge(evidence, claimed.claim, claimed, origin), out)
