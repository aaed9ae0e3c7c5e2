"""A premise that was found false, or could not be confirmed."""

import re
from dataclasses import dataclass

from dpaudit.tracing.pairs import PairedRun
from dpaudit.verdicts.evidence import PremiseName

MARK = (
    "To settle it, mark the private data with dpaudit.private(...), or name their file with "
    "--data. All else is then taken to be public."
)
BLACK_BOX = (
    "To test any noise as a black box, check a function of the data: dpaudit check "
    "FILE.py:FUNCTION --data FILE --epsilon E."
)
OWN_PART = "Give each rank its own part of the data."
POISSON = "Draw every batch by Poisson sampling, and train on the loader that does so."


@dataclass(frozen=True)
class Fault:
    premise: PremiseName
    cause: str
    """What is wrong, where, and how to mend it."""
    is_proved: bool = False
    pair: PairedRun | None = None
    """The runs that showed it, which must repeat beside a control."""


def at(line: str | None) -> str:
    return f" at {line}" if line else ""


def crashed(premise: PremiseName, pair: PairedRun, how: str) -> Fault:
    """Only the error's type is kept, since its message may quote a record."""
    lines = (pair.other.failure or "").rstrip().splitlines()
    error = next((one for one in lines[::-1] if re.match(r"[\w.]+Error\b", one)), lines[-1])
    words = error if error.startswith("The script") else error.partition(":")[0][:60]
    return Fault(premise, f"The script failed {how} ({words}), so its runs cannot be compared.")
