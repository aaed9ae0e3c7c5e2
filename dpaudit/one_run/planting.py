"""Planting canaries for an audit of one training run, and taking their weights out again."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from dpaudit.canaries import gauge, head
from dpaudit.canaries.manifest import Manifest
from dpaudit.canaries.rows import Planted
from dpaudit.core.errors import AuditError
from dpaudit.one_run import kinds
from dpaudit.one_run.base import Request
from dpaudit.one_run.scoring import require_share
from dpaudit.readers import checkpoints


def plant(request: Request, path: Path, name: str, seed: int | None) -> Planted:
    """The data set with the canaries of the manifest at `path`, which is drawn if it is new."""
    kind = kinds.named(name)
    require_share(request.clip_share)
    wanted = kind.settings(request)
    if path.exists():
        manifest = Manifest.load(path)
        if (held := {key: manifest.settings.get(key) for key in wanted}) != wanted:
            raise AuditError(f"manifest: {path} holds other canaries ({held}). Name a new file.")
    else:
        manifest = kind.draw(request, np.random.default_rng(seed))
        manifest.save(path)
    return kind.plant(request, manifest)


def strip(trained: Any) -> dict[str, Tensor]:
    """The weights without those that `plant` added. A module loses them in place."""
    if isinstance(trained, nn.Module):
        gauge.detach(trained)
        head.detach(trained)
    state = checkpoints.read_state(trained)
    return {k: v for k, v in state.items() if not {gauge.NAME, head.NAME} & set(k.split("."))}
