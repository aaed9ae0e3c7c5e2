"""The errors that reach users as one message, without a traceback, on one screen."""

import difflib
from collections.abc import Iterable

_ROWS, _WIDTH = 22, 80


class AuditError(ValueError):
    """Bad input or a failed audit. The message names the cause and, if there is one, the remedy.

    One that would not fit on a screen loses its middle, as the cause comes first, and the remedy or
    the end of a traceback last.
    """

    def __str__(self) -> str:
        return _fitted(super().__str__())


class Refusal(AuditError):
    """An accountant cannot vouch for an event. The message names the unmet assumption."""


class UserCodeError(AuditError):
    """Code supplied by the user failed. The message ends with that code's own traceback."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to `word`, or lists them."""
    options = sorted(choices)
    if nearest := difflib.get_close_matches(word, options, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {listed(options, 600)}."


def clipped(text: str, most: int = 60) -> str:
    """`text`, without its middle if it has more than `most` characters."""
    kept = (most - 3) // 2
    return text if len(text) <= most else f"{text[:kept]}...{text[-kept:]}"


def listed(items: Iterable[str], room: int = 240) -> str:
    """As many of `items` as fit in `room` characters, and a count of the others."""
    words, shown = list(items), []
    for word in map(clipped, words):
        if (room := room - len(word) - 2) < 0:
            break
        shown.append(word)
    return ", ".join(shown) + f" and {len(words) - len(shown):,} more" * (len(shown) < len(words))


def _fitted(message: str) -> str:
    lines = [clipped(line, 12 * _WIDTH) for line in message.split("\n")]
    if _rows(lines) <= _ROWS:
        return "\n".join(lines)
    lines = [clipped(line, 4 * _WIDTH) for line in lines]
    if _rows(lines) <= _ROWS:
        return "\n".join(lines)
    # A traceback names its exception at the margin, and the exception's text may be long itself.
    frames = [i for i, line in enumerate(lines) if line.startswith('  File "')]
    last = frames[-1] if frames else len(lines)
    named = next((i for i in range(last, len(lines)) if not lines[i].startswith(" ")), last)
    kept: set[int] = set()
    for i in [0, len(lines) - 1, named, last, *range(len(lines) - 2, 0, -1)]:
        if i < len(lines) and _rows(lines[k] for k in kept | {i}) > _ROWS - 3:
            break
        kept |= {i} if i < len(lines) else set()
    return "\n".join("  ...\n" * (i > 0 and i - 1 not in kept) + lines[i] for i in sorted(kept))


def _rows(lines: Iterable[str]) -> int:
    return sum(max(1, -(-len(line) // _WIDTH)) for line in lines)
