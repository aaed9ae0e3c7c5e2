"""The kinds of canary that `plant` can add, by name."""

from dpaudit.checkpoints import coins
from dpaudit.checkpoints.base import Kind
from dpaudit.checkpoints.gauge import GaugeKind
from dpaudit.core.errors import AuditError, suggestion

KINDS: dict[str, Kind] = {
    kind.name: kind
    for kind in (GaugeKind(), coins.Gradient(), coins.Mislabelled(), coins.Blank(), coins.Text())
}


def named(name: str) -> Kind:
    if name not in KINDS:
        raise AuditError(f"kind: unknown kind {name!r}. {suggestion(name, KINDS)}")
    return KINDS[name]
