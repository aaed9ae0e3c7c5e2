"""The attacks on attacks/zogd-hidden-state.toml: `python benchmarks/zogd_attacks.py [MODELS]`.

Two of the canaries depend on the iterate. Each pushes the model further the way it has strayed.
"""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

import dpaudit
from dpaudit.core.rounding import down, up

RECIPE = Path(__file__).parents[1] / "attacks/zogd-hidden-state.toml"


@dataclass
class Cone:
    """A steep loss that falls with the norm of the first coordinates, and then its opposite."""

    coordinates: int

    def __len__(self):
        return 2

    def losses(self, parameters, rows):
        norms = parameters[:, : self.coordinates].norm(dim=1, keepdim=True)
        return 1e4 * norms * torch.tensor([-1, 1])[rows]

    def add_gradients(self, parameters, rows, clipping, total):
        """Zeroth-order training takes none."""


def straying(coordinates):
    def adversary(setup):
        cone = Cone(coordinates)
        attack = lambda release: cone.losses(release.parameters, [1])[:, 0]  # noqa: E731
        return dpaudit.Strategy(dpaudit.Canary(cone), attack, "A cone, scored by the norm.")

    return {"adversary": adversary}


ATTACKS = {
    "`steep-linear`": {},
    "The same, with 10 `canaries`": {"settings": {"adversary.canaries": 10}},
    "A canary that pushes one coordinate away from 0": straying(1),
    "One that pushes the whole model away from 0": straying(20),
    "`known-directions`": {"settings": {"adversary.name": "known-directions"}},
}

if __name__ == "__main__":
    print("| Attack | `epsilon_lower` | `epsilon_gaussian` | Upper bound |\n|---|---|---|---|")
    for name, given in ATTACKS.items():
        settings = given.get("settings", {}) | (
            {"models": int(sys.argv[1])} if sys.argv[1:] else {}
        )
        with tempfile.TemporaryDirectory() as out:
            found = dpaudit.run(
                RECIPE, settings, adversary=given.get("adversary"), out=out, progress=False
            )
        bounds = down(found.epsilon_lower, 2), down(found.epsilon_gaussian, 2)
        print("", name, *bounds, up(found.epsilon_upper, 2), "", sep=" | ", flush=True)
