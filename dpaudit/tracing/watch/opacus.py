"""The claim in Opacus's accountants. It is read from public attributes, and tests nothing."""

import importlib.util
from collections.abc import Callable
from typing import Any

from dpaudit.tracing.ledger import Engine, Ledger, Segment
from dpaudit.tracing.watch.state import around

MODULES = ("opacus",) if importlib.util.find_spec("opacus") else ()
"""What to import before the script starts, so that it can be watched."""


class Accountants:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.by_id: dict[int, tuple[Any, int]] = {}
        self.stepped: set[int] = set()

    def watch(self) -> None:
        if not MODULES:
            return
        from opacus import PrivacyEngine, accountants

        around(PrivacyEngine, "make_private", self._made)
        around(PrivacyEngine, "make_private_with_epsilon", self._targeted)
        for kind in accountants.IAccountant.__subclasses__():
            around(kind, "step", self._step)
            around(kind, "get_epsilon", self._epsilon)
        around(accountants.RDPAccountant, "get_privacy_spent", self._epsilon)

    def _index(self, accountant: Any) -> int:
        if id(accountant) not in self.by_id:
            self.by_id[id(accountant)] = accountant, len(self.ledger.engines)
            self.ledger.engines.append(Engine())
        return self.by_id[id(accountant)][1]

    def _made(self, make: Callable[..., Any], engine: Any, **options: Any) -> Any:
        known = self.ledger.engines[self._index(engine.accountant)]
        known.target, known.clips = None, True
        return make(engine, **options)

    def _targeted(self, make: Callable[..., Any], engine: Any, **options: Any) -> Any:
        made = make(engine, **options)
        if not engine.accountant.history:  # A later target is for its own steps alone.
            target = float(options["target_epsilon"]), float(options["target_delta"])
            self.ledger.engines[self._index(engine.accountant)].target = target
        return made

    def _step(self, step: Callable[..., Any], accountant: Any, **told: Any) -> Any:
        index, steps = self._index(accountant), self.ledger.steps
        engine = self.ledger.engines[index]
        if index not in self.stepped:
            self.stepped.add(index)
            engine.earlier = _history(accountant)
        noise, rate = float(told["noise_multiplier"]), min(1.0, float(told["sample_rate"]))
        if steps and steps[-1].claim is None:
            steps[-1].claim = index, noise, rate
        same = engine.history and engine.history[-1][:2] == (noise, rate)
        engine.history.append((noise, rate, engine.history.pop()[2] + 1 if same else 1))
        return step(accountant, **told)

    def _epsilon(self, ask: Callable[..., Any], accountant: Any, *args: Any, **kwargs: Any) -> Any:
        answer, delta = ask(accountant, *args, **kwargs), kwargs.get("delta", next(iter(args), 0))
        if id(accountant) in self.by_id and 0 < delta < 1:
            epsilon = float(answer[0] if isinstance(answer, tuple) else answer)
            engine = self.ledger.engines[self._index(accountant)]
            engine.reported = epsilon, float(delta), len(self.ledger.steps)
        return answer

    def finish(self) -> None:
        """Take each history as it stands at the end, since a script may have cleared it."""
        for accountant, index in self.by_id.values():
            engine = self.ledger.engines[index]
            skipped, engine.history = sum(steps for *_, steps in engine.earlier), []
            for noise, rate, steps in _history(accountant):
                if steps > skipped:
                    engine.history.append((noise, rate, steps - skipped))
                skipped = max(0, skipped - steps)


def _history(accountant: Any) -> list[Segment]:
    return [(float(s), min(1.0, float(q)), int(n)) for s, q, n in accountant.history]
