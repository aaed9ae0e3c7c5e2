"""The suite of probes: what each one plants, how its scores are read, and what a failure means.

Every probe uses exactly the stated number of records. Those that are not canaries have a zero
gradient, so that an absent canary is the zero-out neighbour of a present one.
"""

import math
from dataclasses import dataclass

MOST_CANARIES = 4096
SIZES = (1e3, 1e5)
"""Gradient norms far above any clip norm. The noise probe's canaries alternate between them."""


@dataclass(frozen=True)
class Test:
    """One way of scoring a probe's runs."""

    name: str
    probe: str
    weight: float
    """Its share of the false-alarm level and of the confidence. A suite's shares total 1."""
    description: str
    cause: str
    view: int = 0
    """Which of the probe's scores it reads."""
    part: tuple[int, int] = (0, 1)
    """It reads every n-th canary from the i-th, given as (i, n)."""


_SHARED = "Subtracting {} removes the noise: one draw is shared between them."
_UNPROTECTED = "The {} gets too little noise or none, while other tensors get theirs."
_BUFFERS = Test(
    "buffers",
    "buffers",
    0.1,
    "One huge record per run, scored by the tensors that the training added to the model.",
    "A buffer of the returned model, such as a running mean, records the data without noise.",
)
FIRST_ORDER = [
    Test(
        "noise",
        "noise",
        0.45,
        "Oversized gradients, each on its own weight.",
        "There is too little noise.",
    ),
    Test(
        "spread",
        "spread",
        0.1,
        "Each gradient is spread over four tensors.",
        "A record's whole gradient can exceed the clip norm: each layer is probably clipped to "
        "the norm that the noise assumes for all layers together.",
    ),
    *(
        Test(
            f"weights-{i + 1}",
            "tensors",
            0.03,
            f"Gradients in the {place} of three weight tensors.",
            _UNPROTECTED.format(f"{place} weight tensor"),
            part=(i, 3),
        )
        for i, place in enumerate(("first", "second", "third"))
    ),
    *(
        Test(
            f"biases-{i + 1}",
            "biases",
            0.035,
            f"Gradients in the {place} of two biases.",
            _UNPROTECTED.format(f"{place} bias"),
            part=(i, 2),
        )
        for i, place in enumerate(("first", "second"))
    ),
    *(
        Test(
            f"shared-{name}",
            "tensors",
            0.03,
            f"A canary's weight minus {other}.",
            _SHARED.format(other),
            view=view,
        )
        for view, name, other in (
            (1, "tensors", "the same weight of another tensor"),
            (2, "columns", "the next weight in its row"),
            (3, "rows", "the next weight in its column"),
        )
    ),
    Test(
        "opposed",
        "opposed",
        0.1,
        "One huge gradient per run, while every other record pushes the opposite way.",
        "One record can reverse its batch-mates' contribution: the clipping is probably applied "
        "after the gradients are summed or averaged.",
    ),
    _BUFFERS,
]
ZEROTH_ORDER = [
    Test(
        "slope",
        "slope",
        0.9,
        "Copies of a steep linear loss, all present or all absent in each run.",
        "There is too little noise on the loss differences, or they are not clipped one by one.",
    ),
    _BUFFERS,
]
ONE_PER_RUN = ("opposed", "buffers", "slope")
"""The probes with a single coin in each run."""


def fair_slots(records: int) -> int:
    """The most coins whose members fit in the data set, unless they are six deviations too many."""
    fitting = int((math.sqrt(9 + 2 * records) - 3) ** 2)
    return min(MOST_CANARIES, max(records, fitting))


def default_runs(records: int, zeroth_order: bool) -> int:
    """Of the main probe: enough for about 110,000 canaries."""
    return 600 if zeroth_order else min(256, max(32, round(110_000 / fair_slots(records))))
