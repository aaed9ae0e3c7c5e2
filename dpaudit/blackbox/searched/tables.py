"""The features of outputs that are samples of rows, such as synthetic tables."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.blackbox.searched.source import literal

MOST_COLUMNS = 256
_FEW_VALUES, _MOST_VALUES = 32, 256
_MOST_CROSSED, _MOST_CELLS = 6, 36
_SUMMARIES = ["min", "max", "mean", "std", "nunique"]

Feature = tuple[str, np.ndarray]


def features(name: str, frames: list[pd.DataFrame], record: Mapping[Any, Any]) -> Iterator[Feature]:
    """Summaries, and one-way and two-way counts, of frames that have the same columns."""
    whole, count = pd.concat(frames, ignore_index=True), len(frames)
    owner = np.repeat(np.arange(count), list(map(len, frames)))

    def tally(codes: np.ndarray, size: int) -> np.ndarray:
        """[size, frames]: the rows with each code. A negative one is not counted."""
        cells = (codes * count + owner)[codes >= 0]
        return np.bincount(cells, minlength=size * count).reshape(size, count)

    shared = {k: v for k, v in record.items() if k in whole and literal(k) and literal(v)}
    if shared and whole.columns.is_unique:  # Rows that equal the record may be copied, or withheld.
        test = " & ".join(f"({name}[{k!r}] == {literal(v)})" for k, v in shared.items())
        equal = np.all([whole[k].isin([v]) for k, v in shared.items()], axis=0)
        yield f"({test}).sum()", tally(equal - 1, 1)[0]
    crossed = []
    for place, label in enumerate(whole.columns[:MOST_COLUMNS]):
        key = literal(label) if whole.columns.is_unique else None
        column = f"{name}[{key}]" if key else f"{name}.iloc[:, {place}]"
        values = whole.iloc[:, place]
        if (missing := values.isna().to_numpy()).any():
            yield f"{column}.isna().sum()", tally(missing - 1, 1)[0]
        if isinstance(frames[0].dtypes.iloc[place], pd.CategoricalDtype):
            sizes = [len(frame.dtypes.iloc[place].categories) for frame in frames]
            yield f"len({column}.cat.categories)", np.array(sizes)
        if values.dtype.kind in "mM":
            column, values = f"{column}.astype('int64')", values.astype("int64")
        is_numeric = values.dtype.kind in "biuf"
        if not is_numeric and not pd.api.types.is_string_dtype(values):
            column, values = f"{column}.map(str)", values.map(str)
        kinds = _SUMMARIES if is_numeric else _SUMMARIES[-1:]
        for kind, found in values.groupby(owner).agg(kinds).reindex(range(count)).items():
            yield f"{column}.{kind}()", found.to_numpy(float, na_value=np.nan)
        tests, codes = _cells(column, values, is_numeric)
        yield from zip((f"({test}).sum()" for test in tests), tally(codes, len(tests)), strict=True)
        crossed.append((tests, codes))
    for (ours, a), (theirs, b) in itertools.combinations(crossed[:_MOST_CROSSED], 2):
        if len(ours) * len(theirs) <= _MOST_CELLS:
            codes = np.where((a < 0) | (b < 0), -1, a * len(theirs) + b)
            names = [f"(({one}) & ({other})).sum()" for one in ours for other in theirs]
            yield from zip(names, tally(codes, len(names)), strict=True)


def _cells(column: str, values: pd.Series, is_numeric: bool) -> tuple[list[str], np.ndarray]:
    """The tests that sort a column's rows, and the index of the one that each row passes."""
    counts = values.value_counts()
    if is_numeric and len(counts) > _FEW_VALUES:
        numbers = values.to_numpy(float, na_value=np.nan)
        inner = np.quantile(numbers[np.isfinite(numbers)], np.linspace(0, 1, 7)[1:-1])
        edges = sorted({-np.inf, np.inf, *(float(f"{edge:.3g}") for edge in inner)})
        tests = [
            f"{column}.between({literal(low)}, {literal(high)}, 'left')"
            for low, high in itertools.pairwise(edges)
        ]
        codes = np.searchsorted(edges, numbers, "right") - 1
        return tests, np.where(codes < len(tests), codes, -1)
    kept = counts.index[:_MOST_VALUES]
    return [f"{column} == {literal(value)}" for value in kept], kept.get_indexer(values)
