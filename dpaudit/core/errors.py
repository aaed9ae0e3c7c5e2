"""The errors that reach users as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class AuditError(ValueError):
    """Bad input or a failed audit. The message names the cause and, if there is one, the remedy."""


class Refusal(AuditError):
    """An accountant cannot vouch for an event. The message names the unmet assumption."""


class UserCodeError(AuditError):
    """Code supplied by the user failed. The message ends with that code's own traceback."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to `word`, or lists them all."""
    options = sorted(choices)
    nearest = difflib.get_close_matches(word, options, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(options)}."
