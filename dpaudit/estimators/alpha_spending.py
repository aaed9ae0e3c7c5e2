"""Looking at a growing audit again and again, without inflating its error.

The looks come at sizes fixed once and for all, each with its own share of every level. The shares
total 1, so the chance that any look ever errs is at most the level, however the stop is chosen.
"""

import itertools
from collections.abc import Iterator

FIRST = 250
_EVEN = 8  # The looks up to 32,000 models get a tenth each, and all later ones share the rest.


def interim_analyses(most: int) -> Iterator[tuple[int, float]]:
    """Each look's number of models, up to `most`, and its share."""
    for index in itertools.count():
        if (models := FIRST << index) > most:
            return
        late = index - _EVEN + 1
        yield models, 0.1 if late < 1 else 0.2 / (late * (late + 1))
