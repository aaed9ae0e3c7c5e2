"""Bringing what an earlier release stored up to date as it loads. Only this file knows of them.

A migration adds what is missing, and never changes a stored figure or verdict.
"""

import contextlib
import json
import re
import shlex
from pathlib import Path
from typing import Any

from dpaudit.results import provenance, redaction
from dpaudit.results.schema import GAUSSIAN_CONDITION, Route

_CONDITIONS = {
    "public-statistics": "The features are standardised",
    "declared-event": "The upper bounds are those of the privacy event",
}
"""Each condition of an upper bound, with the start of the warning that alone recorded it."""


def migrate(stored: dict[str, Any]) -> dict[str, Any]:
    """The content of a `result.json` or an `audit.json`, as this release would have written it."""
    if "identity" in stored:
        return stored | {"identity": _identity(stored["identity"])}
    if "accountant" in stored:
        return {"kind": "test-accountant", "route": "accountant"} | stored
    if "points" in stored:
        points = list(map(_outcome, stored["points"]))
        return {"kind": "run", "route": "sweep"} | stored | {"points": points}
    return _outcome(stored)


def _outcome(stored: dict[str, Any]) -> dict[str, Any]:
    """0.1 stored no `kind`. None before 0.3 stored its route, its unit or its conditions."""
    if "route" in stored:
        return stored
    applies = stored.get("epsilon_gaussian_condition", GAUSSIAN_CONDITION) == GAUSSIAN_CONDITION
    applies &= (stored.get("claim") or {}).get("kind") != "epsilon"
    route, warnings = _route(stored), stored.get("warnings", ())
    is_check = (stored.get("command") or "").startswith(("dpaudit check ", "dpaudit.check("))
    found = {
        "kind": "check" if is_check else provenance.COMMANDS[route],
        "route": route,
        "epsilon_gaussian_applies": applies,
    }
    found["upper_conditions"] = [
        name for name, start in _CONDITIONS.items() if any(w.startswith(start) for w in warnings)
    ]
    if ((stored.get("recipe") or {}).get("mechanism") or {}).get("name") in ("normec", "clip21"):
        found["unit"] = "client"
    return found | stored | _stopped(stored)


def _stopped(stored: dict[str, Any]) -> dict[str, Any]:
    """Only its command said that a script's check had ended early."""
    flags = (stored.get("command") or "").partition(" -- ")[0]
    if "--keep" in flags or not (steps := re.search(r"--stop-after (\d+)", flags)):
        return {}
    is_partial = not re.search(r"--(epsilon|steps) ", flags)
    claim = stored.get("claim") and stored["claim"] | {"is_partial": is_partial}
    return {"stopped_after": int(steps[1]), "claim": claim}


def _route(stored: dict[str, Any]) -> Route:
    if stored.get("recipe") is not None:
        return "recipe"
    if stored.get("threat_model") == "supplied-scores":
        return "scores"
    if stored.get("threat_model") == "black-box":
        return "black-box"
    if stored.get("method") == "paired-runs":
        return "script"
    if stored.get("canaries") == 0 and stored.get("gauge") is None:
        return "inspections"
    if stored.get("probes"):
        return "probes"
    if stored.get("gauge"):
        return "gauge"
    was_split = any("fair coin decided" in words for words in stored.get("warnings", ()))
    return "membership" if was_split or stored.get("kind") == "membership" else "canaries"


def _identity(stored: dict[str, Any]) -> dict[str, Any]:
    """Before 0.3, an identity held absolute paths and whole command lines."""
    found = dict(stored)
    if "recipe" in found:
        found["recipe"] = provenance.identity(found["recipe"])
    if "sweep" in found:
        found["sweep"] = list(map(provenance.identity, found["sweep"]))
    if "check" in found:
        found["arguments"] = redaction.words(found.get("arguments", ()))
        if found.get("command"):
            found["command"] = redaction.line(found["command"], shlex.split(found["command"]))
    return found


def copies_beside(scores: Path) -> int | None:
    """The copies of the canary behind an audit's `scores.csv`. 0.1 kept them only in the recipe."""
    if scores.name == "scores.csv" and (scores.parent / "audit.json").is_file():
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads((scores.parent / "result.json").read_bytes())
            return int(stored["recipe"]["adversary"]["copies"])
    return None
