"""Alpha spending: testing a growing audit again and again, without inflating its error.

The interim analyses come at fixed numbers of models, and each spends its own weight of every
significance level.
"""

import itertools
from collections.abc import Iterator

FIRST = 250
"""The number of models at the first interim analysis. Each later one has twice as many."""
_EVEN = 8  # The analyses up to 32,000 models weigh a tenth each, and later ones divide the rest.


def interim_analyses(max_models: int) -> Iterator[tuple[int, float]]:
    """Yield (models, weight) for each analysis of a group-sequential test, up to `max_models`.

    The weights total at most 1, so by Bonferroni any stopping rule is valid.
    """
    for index in itertools.count():
        if (models := FIRST << index) > max_models:
            return
        late = index - _EVEN + 1
        yield models, 0.1 if late < 1 else 0.2 / (late * (late + 1))
