"""Planting canaries for an audit of one training run, and taking their weights out again."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from dpaudit.checkpoints import head, kinds
from dpaudit.checkpoints.base import Request
from dpaudit.checkpoints.manifest import Manifest
from dpaudit.checkpoints.scoring import require_share
from dpaudit.core.errors import AuditError
from dpaudit.gauge import on_torch as gauge
from dpaudit.readers import checkpoints


def plant(request: Request, path: Path, name: str, seed: int | None) -> Any:
    """The data set with the canaries of the manifest at `path`, which is drawn if it is new."""
    kind = kinds.named(name)
    require_share(request.clip_share)
    wanted = kind.settings(request)
    if not path.exists():
        kind.draw(request, np.random.default_rng(seed)).offer(path)
    manifest = Manifest.load(path)  # It may be another rank's.
    if (held := {key: manifest.settings.get(key) for key in wanted}) != wanted:
        raise AuditError(f"manifest: {path} holds other canaries ({held}). Name a new file.")
    return kind.plant(request, manifest)


def strip(trained: Any) -> Any:
    """The weights without those that `plant` added. A module loses them in place."""
    if isinstance(trained, dict) and trained.keys() == {"model", gauge.NAME}:
        return trained["model"]  # A pytree of JAX's.
    if isinstance(trained, nn.Module):
        gauge.detach(trained)
        head.detach(trained)
    state = checkpoints.read_state(trained)
    return {k: v for k, v in state.items() if not {gauge.NAME, head.NAME} & set(k.split("."))}
