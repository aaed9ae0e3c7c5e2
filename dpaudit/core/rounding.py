"""Numbers as text, rounded against ourselves: lower bounds down and upper bounds up."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal


def down(value: float, places: int = 3) -> str:
    """`value` as text, rounded down to `places` decimals."""
    return _rounded(value, places, ROUND_FLOOR)


def up(value: float, places: int = 3) -> str:
    """`value` as text, rounded up to `places` decimals."""
    return _rounded(value, places, ROUND_CEILING)


def _rounded(value: float, places: int, mode: str) -> str:
    if not math.isfinite(value):
        return str(value)
    exact = Decimal(repr(float(value)))
    if abs(value) >= 1e9:
        return f"{Context(prec=places + 1, rounding=mode).plus(exact):e}"
    return f"{exact.quantize(Decimal(1).scaleb(-places), rounding=mode):f}"
