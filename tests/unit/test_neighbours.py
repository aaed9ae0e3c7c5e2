"""Every pair that the black-box search could count is neighbours that the claim covers."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

from dpaudit.blackbox.searched import bounds, subject
from dpaudit.blackbox.searched.source import MODULES
from dpaudit.readers.columns import Format

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "dose": RNG.uniform(7.351, 7.449, 12).astype(np.float32),
        "age": RNG.integers(18, 90, 12).astype(np.uint8),
        "label": [1, 2, 5] * 4,
        "ward": list("abbc" * 3),
    }
)
BOUNDS = {"dose": (7.35, 7.45), "age": (17.5, 93), "label": [1, 2, 5, 8], "ward": list("abcd")}


@pytest.mark.parametrize("fewest", [None, 0, 5, 12, 30])
@pytest.mark.parametrize("replaces", [False, True])
def test_pairs_differ_by_one_record_within_the_bounds_and_the_sizes(replaces, fewest):
    known = bounds.parse(BOUNDS)
    found = subject.of_data(TABLE, Format(), known, replaces, fewest)
    crafted, rows = found.crafted, eval(found.definitions["rows"], {"data": TABLE})
    pairs = crafted.pairs()
    pairs += [pair for one in [*crafted.screenings(), crafted.marked()] for pair in one.meant]
    for _ in range(2):
        pairs += [varied for pair in pairs[::-17] for varied in crafted.variations(pair)]
    names, seen = MODULES | {"rows": rows, "build": lambda rows: list(map(tuple, rows))}, set()
    for pair in pairs:
        first, second = eval(pair.first, names), eval(pair.second, names)
        if replaces:
            assert sum(a != b for a, b in zip(first, second, strict=True)) <= 1
            assert len(second) == 12 if fewest is None else len(second) >= fewest
        else:
            assert (Counter(first) - Counter(second)).total() == len(first) - len(second) == 1
            assert len(second) >= (fewest or 0)
        seen |= {*first, *second}
    built = eval(found.definitions["build"], MODULES | {"data": TABLE})(list(seen))
    assert list(built.dtypes) == list(TABLE.dtypes) and len(built) > 200
    for name, bound in known.items():
        assert all(map(bound.holds, built[name].tolist()))
    assert {8, "d"} <= {*built["label"], *built["ward"]}
