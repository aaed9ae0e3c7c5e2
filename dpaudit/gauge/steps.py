"""The sizes of a training's steps, as far as a reading can allow for them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dpaudit.core.errors import AuditError, suggestion

_EVENNESS = {"constant": 1.0, "linear": math.sqrt(3) / 2, "cosine": math.sqrt(2 / 3)}
"""The mean of each schedule's learning rates over their root mean square. Two decay to zero."""
_PLAIN = "with one clip norm and no weight decay or averaging"


@dataclass(frozen=True)
class StepSizes:
    evenness: float = 1.0
    condition: str = f"the learning rate was constant, {_PLAIN}"
    """What a reading of the final weights alone takes for granted."""

    @classmethod
    def declared(cls, schedule: str | Sequence[float] | None) -> "StepSizes":
        if schedule is None:
            return cls()
        if isinstance(schedule, str):
            if schedule not in _EVENNESS:
                hint = suggestion(schedule, _EVENNESS)
                raise AuditError(f"schedule: unknown schedule {schedule!r}. {hint}")
            evenness = _EVENNESS[schedule]
        else:
            rates = np.asarray(schedule, float)
            if rates.ndim != 1 or not (rates.any() and (rates >= 0).all() and rates.sum() < np.inf):
                raise AuditError("schedule: give a name, or each step's learning rate.")
            evenness = float(rates.mean() / np.sqrt(np.square(rates).mean()))
        return cls(evenness, f"the learning rate was as declared, {_PLAIN}")
