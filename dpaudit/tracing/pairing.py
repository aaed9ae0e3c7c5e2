"""Making a reference run, and further runs that are pinned to it."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dpaudit.tracing import design
from dpaudit.tracing.launcher import Launcher
from dpaudit.tracing.ledger import Ledger, RunSpec
from dpaudit.tracing.pairs import PairedRun
from dpaudit.tracing.premises import shifts


@dataclass
class Pairing:
    launcher: Launcher
    delta: float
    names: set[str] = field(default_factory=set)
    references: dict[str | None, "Reference"] = field(default_factory=dict)

    def named(self, name: str) -> str:
        """A name that no other run has."""
        numbered = (name, *(f"{name}-{n}" for n in range(2, len(self.names) + 3)))
        self.names.add(found := next(one for one in numbered if one not in self.names))
        return found

    def reference(self, base: RunSpec, watch: Ledger, turn: int = 0, *gains: Any) -> "Reference":
        assert base.seed is not None
        roles = design.roles(watch, self.delta, turn, base.gain_on != "losses", *gains)
        name, seed = self.named("reference"), base.seed + 2**32 * turn
        spec = replace(base, name=name, seed=seed, turn=turn, roles=roles)
        (ledger,) = self.launcher.run([spec])
        self.references[name] = Reference(self, replace(spec, reference=name), ledger)
        return self.references[name]


@dataclass(frozen=True)
class Reference:
    pairing: Pairing
    spec: RunSpec
    """That of a run that would repeat it."""
    ledger: Ledger

    def pairs(self, wanted: dict[str, dict[str, Any]]) -> dict[str, PairedRun]:
        """A run for each name, with those changes. If unusual data fail, it gets usual ones."""
        named, reference = self.pairing.named, self.ledger
        specs = [replace(replace(self.spec, **how), name=named(k)) for k, how in wanted.items()]
        run = self.pairing.launcher.run
        ledgers = [reference] * len(specs) if reference.failure else run(specs)
        pairs = (PairedRun(reference, *both) for both in zip(ledgers, specs, strict=True))
        found = dict(zip(wanted, pairs, strict=True))
        for name, pair in found.items():
            if pair.other.failure and pair.spec.is_unusual and not reference.failure:
                found[name] = self.like(pair, name, is_unusual=False)
        return found

    def pair(self, name: str, **how: Any) -> PairedRun:
        return self.pairs({name: how})[name]

    def like(self, pair: PairedRun, name: str, **how: Any) -> PairedRun:
        """That run again, with further changes."""
        return self.pairs({name: vars(pair.spec) | how})[name]

    def plain_branches(self, other_data: PairedRun | None) -> frozenset[str]:
        """The lines that test floats which change with the data, and not with the time alone."""

        def differing(pair: PairedRun | None) -> frozenset[str]:
            theirs = pair.other.tests if pair else {}
            return frozenset(k for k, v in self.ledger.tests.items() if theirs.get(k, v) != v)

        lines = differing(other_data)
        return lines and lines - differing(self.pair("control"))

    def confirms(self, pair: PairedRun, repeat: bool) -> bool:
        """Whether a run that changes nothing equals the reference, and `pair` happens again."""
        pairs = self.pairs({"control": {}} | ({"repeat": vars(pair.spec)} if repeat else {}))
        control, size = pairs["control"], np.nan_to_num(pair.largest_shift)
        if not control.is_same or control.largest_shift > shifts.UNMOVED * size:
            return False
        again = pairs.get("repeat", pair)
        is_as_large = abs(np.nan_to_num(again.largest_shift) - size) <= shifts.UNMOVED * size
        return again.is_same == pair.is_same and is_as_large
