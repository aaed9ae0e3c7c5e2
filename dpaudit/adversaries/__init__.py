"""Named bundles of a canary and the attack that looks for it.

These modules import torch only inside `prepare`, so that reading a recipe stays fast.
"""

from dpaudit.adversaries.base import Adversary
from dpaudit.adversaries.client import CraftedClient
from dpaudit.adversaries.custom import Custom, GradientSequence
from dpaudit.adversaries.dimension import RandomDimension, SimulatedDimension
from dpaudit.adversaries.inputs import Blank, ClipBkd, LossBaseline, Mislabelled, Optimised
from dpaudit.adversaries.landscape import LikelihoodRatio, Ridge, Shuffle
from dpaudit.adversaries.replay import Replay
from dpaudit.adversaries.steep import KnownDirections, SteepLinear
from dpaudit.adversaries.transcript import Transcript

ADVERSARIES: dict[str, type[Adversary]] = {
    "simulated-dimension": SimulatedDimension,
    "random-dimension": RandomDimension,
    "loss": LossBaseline,
    "mislabelled": Mislabelled,
    "blank": Blank,
    "clipbkd": ClipBkd,
    "optimised": Optimised,
    "ridge": Ridge,
    "likelihood-ratio": LikelihoodRatio,
    "shuffle": Shuffle,
    "crafted-client": CraftedClient,
    "gradient-sequence": GradientSequence,
    "steep-linear": SteepLinear,
    "known-directions": KnownDirections,
    "replay": Replay,
    "transcript": Transcript,
}

__all__ = ["ADVERSARIES", "Adversary", "Custom"]
