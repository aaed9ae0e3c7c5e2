"""The replay adversary: it rebuilds a zeroth-order run's path from its published directions.

It can then subtract what the known records did, which otherwise hides the canary.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

import numpy as np
from pydantic import Field

from dpaudit.adversaries.base import Setup, Strategy
from dpaudit.adversaries.steep import SteepLinear
from dpaudit.core.events import sensitivity
from dpaudit.core.training import Attack
from dpaudit.mechanisms.pazo import Pazo
from dpaudit.mechanisms.zeroth_order import ZerothOrder


class Replay(SteepLinear):
    """The steep canary, scored on a replay of the run. It is told the directions afterwards."""

    starter: ClassVar = {"mechanism.name": "dpzero"}
    threat_model: ClassVar = "known-directions"
    stops: ClassVar = 2  # Each costs another training.

    name: str = "replay"
    iterations: int = Field(
        20, ge=1, le=1000, description="the refinements of a path that is not exact"
    )

    def prepare(self, setup: Setup) -> Strategy:
        from dpaudit.adversaries.replay import choices, paths, slopes

        mechanism = setup.mechanism
        assert isinstance(mechanism, ZerothOrder)  # No other offers this threat model.
        canary, _, words = self._canary(setup)
        kind: Callable[[paths.Walker, int], Attack] = slopes.SlopeReplay
        if isinstance(mechanism, Pazo) and mechanism.variant == "select":
            canary, words = choices.canary(setup, mechanism), choices.DESCRIPTION
            kind = choices.ChoiceReplay
        absent = np.zeros((1, 1, sensitivity(mechanism.adjacency)))
        block = setup.block(canary, absent, setup.rng.spawn(1)[0])
        return Strategy(
            canary,
            kind(paths.Walker(mechanism, block), self.iterations),
            f"{words} The attack rebuilds the run's path, and the score is the likelihood ratio of "
            "what the known records leave unexplained.",
        )
