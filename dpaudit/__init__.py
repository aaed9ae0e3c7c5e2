"""Test differential privacy claims by attacking final models."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dpaudit.adversaries.base import Setup, Strategy
    from dpaudit.api.accounting import account
    from dpaudit.api.auditing import init, report, run
    from dpaudit.api.checking import check
    from dpaudit.api.planning import plan
    from dpaudit.api.refuting import test_accountant
    from dpaudit.api.results import Result, Sweep
    from dpaudit.api.scoring import estimate
    from dpaudit.api.trained import audit_checkpoint, audit_membership
    from dpaudit.canaries.planting import plant
    from dpaudit.core.errors import AuditError
    from dpaudit.core.training import Canary

__version__ = "0.1.0"
__all__ = [
    "AuditError",
    "Canary",
    "Result",
    "Setup",
    "Strategy",
    "Sweep",
    "account",
    "audit_checkpoint",
    "audit_membership",
    "check",
    "estimate",
    "init",
    "plan",
    "plant",
    "report",
    "run",
    "test_accountant",
]

# Resolved on first use, so that `--help` and the commands that do not train start quickly.
_HOMES = {
    "AuditError": "core.errors",
    "Canary": "core.training",
    "Result": "api.results",
    "Setup": "adversaries.base",
    "Strategy": "adversaries.base",
    "Sweep": "api.results",
    "account": "api.accounting",
    "audit_checkpoint": "api.trained",
    "audit_membership": "api.trained",
    "check": "api.checking",
    "plan": "api.planning",
    "plant": "canaries.planting",
    "estimate": "api.scoring",
    "init": "api.auditing",
    "report": "api.auditing",
    "run": "api.auditing",
    "test_accountant": "api.refuting",
}


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module("dpaudit.testing")
    if name not in _HOMES:
        raise AttributeError(f"module 'dpaudit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"dpaudit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
