"""Bringing what an earlier release stored up to date as it loads. Only this file knows of them.

A migration adds what is missing, and never changes a stored figure or verdict.
"""

import contextlib
import json
import shlex
from pathlib import Path
from typing import Any

from dpaudit.results import provenance, redaction
from dpaudit.results.schema import GAUSSIAN_CONDITION


def migrate(stored: dict[str, Any]) -> dict[str, Any]:
    """The content of a `result.json` or an `audit.json`, as this release would have written it."""
    if "identity" in stored:
        return stored | {"identity": _identity(stored["identity"])}
    if "accountant" in stored:
        return {"kind": "test-accountant"} | stored
    if "points" in stored:
        return {"kind": "run"} | stored | {"points": list(map(_outcome, stored["points"]))}
    return _outcome(stored)


def _outcome(stored: dict[str, Any]) -> dict[str, Any]:
    """0.1 stored no `kind`, and none before 0.3 its method, its unit, or if it is Gaussian."""
    applies = stored.get("epsilon_gaussian_condition", GAUSSIAN_CONDITION) == GAUSSIAN_CONDITION
    applies &= (stored.get("claim") or {}).get("kind") != "epsilon"
    is_inspection = stored.get("canaries") == 0 and stored.get("gauge") is None
    found = {"kind": _kind(stored), "epsilon_gaussian_applies": applies}
    if ((stored.get("recipe") or {}).get("mechanism") or {}).get("name") in ("normec", "clip21"):
        found["unit"] = "client"
    return found | {"method": "inspections" if is_inspection else "attack"} | stored


def _kind(stored: dict[str, Any]) -> str:
    if stored.get("recipe") is not None:
        return "run"
    if stored.get("threat_model") == "supplied-scores":
        return "estimate"
    if (stored.get("command") or "").startswith(("dpaudit check ", "dpaudit.check(")):
        return "check"
    was_split = any("fair coin decided" in words for words in stored.get("warnings", ()))
    return "membership" if was_split else "checkpoint"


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
