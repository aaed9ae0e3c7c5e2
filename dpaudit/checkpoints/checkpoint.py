"""The audit of one model that was trained with planted canaries."""

from pathlib import Path

from dpaudit.checkpoints import kinds
from dpaudit.checkpoints.manifest import Manifest
from dpaudit.checkpoints.scoring import Checkpoint, require_share
from dpaudit.core import wrong_files
from dpaudit.core.errors import AuditError
from dpaudit.results import provenance, store
from dpaudit.results.audit import Audit
from dpaudit.verdicts.claim import ClaimSettings
from dpaudit.verdicts.judge import Policy, judge


def audit(
    path: store.Place,
    trained: Checkpoint,
    claimed: ClaimSettings,
    policy: Policy,
    out: store.Place | None,
) -> Audit:
    """Read the canaries of the manifest at `path` from the trained model, and judge them."""
    require_share(trained.clip_share)
    try:
        manifest = Manifest.load(Path(path))
    except AuditError:
        weights = wrong_files.ADVICE["weights"] if Path(path).is_dir() else None
        if remedy := weights or wrong_files.advice(Path(path), "weights", "script", "recipe"):
            raise AuditError(
                f"checkpoint: {path} is no manifest. The file that dpaudit.plant wrote comes "
                f"first, and then the weights. {remedy}"
            ) from None
        raise
    kind = kinds.named(manifest.settings["kind"])
    evidence = kind.evidence(manifest, trained, claimed)
    options = {
        "model": trained.model,
        "reference": trained.reference,
        **claimed.model_dump(),
        **policy.options,
    }
    options |= {"clip_share": trained.clip_share, "schedule": trained.schedule}
    command = None  # A list of learning rates has no flag.
    if isinstance(trained.schedule, str | None):
        command = provenance.call("checkpoint", [path, trained.weights], options)
    others = trained.model, trained.reference, path
    origin = provenance.of_model(
        "gauge" if kind.name == "gauge" else "canaries", command, trained.weights, *others
    )
    return store.save_scored(judge(evidence, claimed.claim, claimed, origin, policy), out)
