"""Named bundles of a canary and the attack that looks for it.

These modules import torch only inside `prepare`, so that reading a recipe stays fast.
"""

from dpaudit.adversaries.base import Adversary
from dpaudit.adversaries.custom import Custom, GradientSequence
from dpaudit.adversaries.dimension import RandomDimension, SimulatedDimension
from dpaudit.adversaries.loss import MislabelledLoss
from dpaudit.adversaries.steep import KnownDirections, SteepLinear
from dpaudit.adversaries.transcript import Transcript

ADVERSARIES: dict[str, type[Adversary]] = {
    "simulated-dimension": SimulatedDimension,
    "random-dimension": RandomDimension,
    "loss": MislabelledLoss,
    "gradient-sequence": GradientSequence,
    "steep-linear": SteepLinear,
    "known-directions": KnownDirections,
    "transcript": Transcript,
}

__all__ = ["ADVERSARIES", "Adversary", "Custom"]
