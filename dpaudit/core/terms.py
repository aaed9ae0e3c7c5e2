"""What a set of scores' bounds depend on, beside the scores. `scores.csv` keeps it."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, ClassVar


@dataclass(frozen=True)
class Terms:
    """Each field that is not at its default is a constant column of that name."""

    RANGES: ClassVar[dict[str, tuple[Callable[[float], Any], float, float]]] = {
        "copies": (math.ceil, 1, 1e9),
        "alpha_share": (float, 1e-12, 1),
        "declared_threshold": (float, -math.inf, math.inf),
        "declared_guesses": (int, 2, 1e9),
        "fair_coins": (bool, 0, 1),
        "not_gaussian": (bool, 0, 1),
        "unknown_split": (bool, 0, 1),
    }

    copies: int = 1
    """The number of records by which the two worlds differ."""
    alpha_share: float = 1.0
    """The part of each significance level that is left after the audit's other analyses."""
    declared_threshold: float | None = None
    declared_guesses: int | None = None
    fair_coins: bool = False
    """Whether dpaudit drew the coins of a run's many canaries."""
    not_gaussian: bool = False
    unknown_split: bool = False
    """Whether these are records of one model, of which nobody declared that coins split them."""

    def columns(self) -> dict[str, float]:
        usual = asdict(Terms())
        return {key: 0 + value for key, value in asdict(self).items() if value != usual[key]}
