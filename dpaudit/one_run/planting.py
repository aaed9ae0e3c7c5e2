"""Planting canaries in the user's own data set, for an audit of one training run."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from dpaudit.canaries.manifest import Manifest
from dpaudit.canaries.rows import Planted
from dpaudit.core.errors import AuditError, suggestion
from dpaudit.one_run.kinds import KINDS


def plant(
    dataset: Any,
    path: Path,
    name: str,
    count: int,
    model: nn.Module | None,
    classes: int | None,
    seed: int | None,
) -> Planted:
    """`dataset` with the canaries of the manifest at `path`, which is drawn if it is new."""
    if name not in KINDS:
        raise AuditError(f"kind: unknown kind {name!r}. {suggestion(name, KINDS)}")
    kind = KINDS[name]
    if count < 2 or (kind.takes_records and count > len(dataset)):
        raise AuditError(f"count: cannot make {count} canaries for {len(dataset)} records.")
    if kind.changes_model != (model is not None):
        raise AuditError('model: pass it if, and only if, the kind is "gradient".')
    if path.exists():
        manifest = Manifest.load(path)
        if manifest.settings != {"kind": name, "count": count, "records": len(dataset)}:
            raise AuditError(
                f"manifest: {path} holds other canaries ({manifest.settings}). Name a new file."
            )
    else:
        manifest = kind.draw(dataset, count, classes, np.random.default_rng(seed))
        manifest.save(path)
    if model is not None:
        kind.attach(model, manifest)
    # Only the members, so that the data set does not give the other canaries away.
    inputs, labels = manifest.inputs[manifest.member], manifest.labels[manifest.member]
    canary = functools.partial(kind.row, dataset[0], inputs, labels)
    return Planted(dataset, manifest.removed, len(inputs), canary)
