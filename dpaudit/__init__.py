"""Test whether a claim of differential privacy is true."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dpaudit.adversaries.base import Setup, Strategy
    from dpaudit.api.account import account
    from dpaudit.api.check import check
    from dpaudit.api.checkpoint import audit_checkpoint
    from dpaudit.api.estimate import estimate
    from dpaudit.api.init import init
    from dpaudit.api.membership import audit_membership
    from dpaudit.api.plan import plan
    from dpaudit.api.plant import plant, strip
    from dpaudit.api.private import private
    from dpaudit.api.read_data import read_data
    from dpaudit.api.report import report
    from dpaudit.api.run import run
    from dpaudit.api.statement import statement
    from dpaudit.api.test_accountant import test_accountant
    from dpaudit.core.errors import AuditError
    from dpaudit.core.training import Canary
    from dpaudit.reports.display import Result, Sweep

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
    "private",
    "read_data",
    "report",
    "run",
    "statement",
    "strip",
    "test_accountant",
]

# Resolved on first use, so that `--help` and the commands that do not train start quickly.
_HOMES = {
    "AuditError": "core.errors",
    "Canary": "core.training",
    "Result": "reports.display",
    "Setup": "adversaries.base",
    "Strategy": "adversaries.base",
    "Sweep": "reports.display",
    "account": "api.account",
    "audit_checkpoint": "api.checkpoint",
    "audit_membership": "api.membership",
    "check": "api.check",
    "estimate": "api.estimate",
    "init": "api.init",
    "plan": "api.plan",
    "plant": "api.plant",
    "private": "api.private",
    "read_data": "api.read_data",
    "report": "api.report",
    "run": "api.run",
    "statement": "api.statement",
    "strip": "api.plant",
    "test_accountant": "api.test_accountant",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("dpaudit")
    if name in ("testing", "extend"):
        return importlib.import_module(f"dpaudit.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'dpaudit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"dpaudit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
