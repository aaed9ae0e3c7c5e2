"""The interface for a mechanism of your own. docs/extending.md has a worked example."""

from dpaudit.core.events import GaussianEvent
from dpaudit.mechanisms.plugin import Plugin as Mechanism
from dpaudit.mechanisms.plugin import Step

__all__ = ["GaussianEvent", "Mechanism", "Step"]
