"""Probes with many canaries in each run, each a constant gradient on weights of its own."""

import math
from typing import Any

import numpy as np

from dpaudit.blackbox.crafted.probes.architectures import Gates
from dpaudit.blackbox.crafted.probes.base import MembershipProbe, ProbeRun, View

_SHARED = "Subtracting {} removes the noise: one draw is shared between them."
_UNPROTECTED = "The {} gets too little noise or none, while other tensors get theirs."


class NoiseProbe(MembershipProbe):
    """Canaries on separate weights of one tensor, whose sizes alternate between small and large."""

    name = "noise"

    def __init__(self, weight: float = 0.45) -> None:
        description = "Oversized gradients, each on its own weight."
        self.views = (View("noise", weight, description, "There is too little noise."),)

    def run(self, trial: ProbeRun) -> dict[str, Any]:
        member = trial.coins()
        model = Gates.square(len(member))
        row, column = model.places(len(member))
        x = model.records(0, row, column, np.resize(trial.setting.sizes[:2], len(member)))
        return {"member": member, "scores": [trial.train(model, x[member]).ours[0][row, column]]}


class SpreadProbe(MembershipProbe):
    """Canaries that push one weight in each of four tensors."""

    name = "spread"
    views = (
        View(
            "spread",
            0.09,
            "Each gradient is spread over four tensors.",
            "A record's whole gradient can exceed the clip norm: each layer is probably clipped to "
            "the norm that the noise assumes for all layers together.",
        ),
    )

    def run(self, trial: ProbeRun) -> dict[str, Any]:
        member, size = trial.coins(weights_each=4), trial.setting.sizes.large
        model = Gates.square(len(member), layers=4)
        row, column = model.places(len(member))
        x = np.sum([model.records(layer, row, column, size) for layer in range(4)], axis=0)
        weights = np.sum(trial.train(model, x[member]).ours, axis=0)
        return {"member": member, "scores": [weights[row, column]]}


class Tensors(MembershipProbe):
    """Canaries in three tensors. Each has a 2 x 2 square to itself, in all three."""

    name = "tensors"
    views = (
        *(
            View(
                f"weights-{i + 1}",
                0.03,
                f"Gradients in the {place} of three weight tensors.",
                _UNPROTECTED.format(f"{place} weight tensor"),
                part=(i, 3),
            )
            for i, place in enumerate(("first", "second", "third"))
        ),
        *(
            View(
                f"shared-{name}",
                0.03,
                f"A canary's weight minus {other}.",
                _SHARED.format(other),
                row=row,
            )
            for row, name, other in (
                (1, "tensors", "the same weight of another tensor"),
                (2, "columns", "the next weight in its row"),
                (3, "rows", "the next weight in its column"),
            )
        ),
    )

    def run(self, trial: ProbeRun) -> dict[str, Any]:
        side = min(24, math.isqrt(trial.setting.most_weights // 12))
        member, model = trial.coins(side**2), Gates(3, 2 * side, 2 * side)
        layer = np.arange(len(member)) % 3
        row, column = 2 * np.array(np.divmod(np.arange(len(member)), side))
        x = model.records(layer, row, column, trial.setting.sizes.large)
        w = np.array(trial.train(model, x[member]).ours)
        others = [
            0,
            w[(layer + 1) % 3, row, column],
            w[layer, row, column + 1],
            w[layer, row + 1, column],
        ]
        return {"member": member, "scores": [w[layer, row, column] - other for other in others]}


class Biases(MembershipProbe):
    """Canaries in two biases."""

    name = "biases"
    views = tuple(
        View(
            f"biases-{i + 1}",
            0.035,
            f"Gradients in the {place} of two biases.",
            _UNPROTECTED.format(f"{place} bias"),
            part=(i, 2),
        )
        for i, place in enumerate(("first", "second"))
    )

    def run(self, trial: ProbeRun) -> dict[str, Any]:
        member, model = trial.coins(512), Gates(2, 256, 1, bias=True)
        row, layer = np.divmod(np.arange(len(member)), 2)
        x = model.records(layer, row, 0, trial.setting.sizes.large)
        x[x == 1] = 0  # With no input, only the bias has a gradient.
        biases = np.array(trial.train(model, x[member]).ours[1::2])
        return {"member": member, "scores": [biases[layer, row]]}


class Rows(MembershipProbe):
    """Canaries that each have a row of weights to themselves, as a token has in an embedding."""

    name = "rows"
    views = (
        View(
            "rows",
            0.02,
            "Each gradient has its own row of weights, and is scored by how far the row moved.",
            "Weights without a gradient get no noise, so those that moved show which records were "
            "used.",
        ),
    )

    def run(self, trial: ProbeRun) -> dict[str, Any]:
        member, model = trial.coins(256), Gates(1, 256, 2)
        x = model.records(0, np.arange(len(member)), 0, trial.setting.sizes.large)
        rows = trial.train(model, x[member]).ours[0][: len(member)]
        return {"member": member, "scores": [np.linalg.norm(rows, axis=1)]}
