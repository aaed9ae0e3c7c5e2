"""Learning, from pilot runs, the event that is most unequally likely on two data sets.

An event is a few conditions, each a range of one feature or of a learned score. It is grown
greedily, by a cautious estimate of the epsilon that it shows. Nothing here is counted in a bound.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dpaudit.blackbox.searched.features import Features
from dpaudit.blackbox.searched.source import roundest

_MOST_FEATURES, _MOST_TERMS, _MOST_CONDITIONS = 24, 32, 8
COPIED = 50.0
"""The merit of an event that shows a record itself, however rarely."""
_MOST_COSTLY = 4
_CAUTION = 1.2  # In units of the square root of a count, whose deviation is a half.
_FOR_RARITY, _FOR_A_SCORE = 0.2, 0.02
_SIGNIFICANT = 3.8  # The deviations by which a further condition must sort the runs.
_SCREENED_CELLS, _MOST_FITTED = 3_000_000, 60_000
_LARGEST = 1e308


@dataclass(frozen=True)
class OutputEvent:
    source: str
    """A condition on `output`. It is false wherever it cannot be evaluated."""
    hits: tuple[int, int]
    """How often it happened on the first data set, and on the second."""
    merit: float
    """A cautious estimate of the epsilon that it shows."""

    @property
    def is_on_first(self) -> bool:
        return self.hits[0] >= self.hits[1]


@dataclass(frozen=True)
class Aim:
    delta: float
    is_bold: bool = True
    """Whether a rare event may win by a gross ratio, which can also be chance."""

    def merit(
        self, more: np.ndarray, fewer: np.ndarray, runs: int, caution: np.ndarray
    ) -> np.ndarray:
        least = np.maximum(np.sqrt(more) - caution, 0) ** 2 - self.delta * runs
        bound = np.log(np.maximum(least, 1e-9) / (np.sqrt(fewer + 0.5) + caution) ** 2)
        # Among events that leak alike, the likelier is proved sooner.
        rarity = 2 / np.sqrt(more + 0.5) + 2 / np.sqrt(fewer + 0.5)
        most = _FOR_RARITY * np.abs(bound).clip(0, 1) if self.is_bold else np.inf
        return bound - np.minimum(rarity, most)


def fewest_hits(epsilon: float) -> int:
    """About how often a pilot must see an event, to suspect that it leaks twice `epsilon`."""
    hits = np.geomspace(1, 1e18, 1000)
    merits = Aim(0.0).merit(hits, hits * math.exp(-2 * epsilon), 0, np.array(_CAUTION))
    return int(hits[merits > epsilon].min(initial=hits[-1]))


def learn(features: Features, is_first: np.ndarray, aim: Aim) -> OutputEvent:
    """`is_first` says which outputs are the first data set's. It is true once in each couple."""
    varying = {name: one for name, one in features.columns.items() if _varies(one)}
    best = _screened(varying, is_first, _MOST_FEATURES)
    for name in [name for name in best if name not in features.truths][:2]:
        # Noise on a lattice leaves the remainder bare.
        best |= {f"{name} % {step}": varying[name] % step for step in (1, 2)}
    found = _grown({name: _Bins.of(one) for name, one in best.items()}, features, is_first, aim)
    if len(varying) < 2 or len(is_first) < 64 or found.hits in _perfect(len(is_first) // 2):
        return found
    # With few runs, a score is fitted on one half and judged on the other.
    is_ample = len(is_first) > 300 * min(len(varying), 10 * _MOST_TERMS)
    half = len(is_first) // 4 * 2
    fitted, judged = (
        (slice(_MOST_FITTED), slice(None)) if is_ample else (slice(half), slice(half, None))
    )
    terms = {name: one for name, one in varying.items() if name not in features.summaries}
    for name, score in _scores(terms, features, is_first, fitted):
        columns = {name: score} | dict(list(best.items())[:6])
        bins = {key: _Bins.of(one[judged]) for key, one in columns.items()}
        other = _grown(bins, features, is_first[judged], aim)
        if name in other.source and other.merit > found.merit + _FOR_A_SCORE * abs(found.merit):
            scale = len(is_first) / len(is_first[judged])
            hits = round(other.hits[0] * scale), round(other.hits[1] * scale)
            found = OutputEvent(other.source, hits, other.merit)
    return found


def of_a_mark(
    features: Features, is_first: np.ndarray, marks: Sequence[float], delta: float
) -> OutputEvent | None:
    """That the output holds a marked record's own value, if it did so on the first data set."""
    for name, values in features.columns.items():
        for mark in marks:
            low, high = sorted((mark * (1 - 1e-6), mark * (1 + 1e-6)))
            shown = is_first[(low < values) & (values <= high)]
            if shown.all() and len(shown) > 1 + delta * len(is_first):
                return OutputEvent(f"{low!r} < {name} <= {high!r}", (len(shown), 0), COPIED)
    return None


def _perfect(runs: int) -> tuple[tuple[int, int], ...]:
    return (runs, 0), (0, runs)


def _varies(values: np.ndarray) -> bool:
    return bool((values != values[0]).any()) and not np.isnan(values).all()


def _best_cuts(matrix: np.ndarray, is_first: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row of `matrix`: how well one cut tells the worlds apart, and its two neighbours."""
    order = np.argsort(matrix, axis=1)
    ascending = np.take_along_axis(matrix, order, axis=1)
    below = np.arange(1, len(is_first))
    lead = np.cumsum(np.where(is_first, 1, -1)[order], axis=1)[:, :-1]
    strength = np.abs(lead) / np.sqrt(np.minimum(below, len(is_first) - below) + 8)
    strength *= (ascending[:, 1:] != ascending[:, :-1]) & ~np.isnan(ascending[:, :-1])
    places = strength.argmax(axis=1)[:, None] + np.arange(2)
    return strength.max(axis=1), np.take_along_axis(ascending, places, axis=1)


def _screened(
    columns: dict[str, np.ndarray], is_first: np.ndarray, most: int
) -> dict[str, np.ndarray]:
    """The most telling columns, the best first. Among equals, the plainer name comes first."""
    if len(columns) < 2:
        return dict(columns)
    names, rows = sorted(columns, key=len), max(64, _SCREENED_CELLS // len(columns) // 2 * 2)
    strength, _ = _best_cuts(np.array([columns[name][:rows] for name in names]), is_first[:rows])
    return {names[i]: columns[names[i]] for i in np.argsort(-strength, kind="stable")[:most]}


@dataclass(frozen=True)
class _Bins:
    """A column cut into ranges, which are finest in its tails."""

    codes: np.ndarray
    """Each value's range. A missing value has one of its own, after the last."""
    gaps: np.ndarray
    """[cuts, 2]: the values on either side of each cut."""

    @classmethod
    def of(cls, values: np.ndarray) -> "_Bins":
        values = values.clip(-_LARGEST, _LARGEST)
        ascending = np.sort(values[~np.isnan(values)])
        if (size := len(ascending)) > 64:
            tails = np.geomspace(4, size / 8, 16)
            ranks = np.concatenate([tails, np.linspace(0, size - 1, 33), size - 1 - tails])
            distinct, counts = np.unique(ascending, return_counts=True)
            atoms = distinct[counts > 2][np.argsort(-counts[counts > 2])[:12]]
            marks = np.concatenate([ascending[ranks.astype(int)], atoms])
            # A cut goes on both sides of each mark, as it may be an atom.
            after = [np.searchsorted(ascending, marks, side) for side in ("left", "right")]
            starts = np.unique(np.concatenate([after[0][after[1] - after[0] > 1], after[1]]))
        else:
            starts = np.flatnonzero(np.diff(ascending)) + 1
        starts = starts[(starts > 0) & (starts < size)]
        gaps = np.stack([ascending[starts - 1], ascending[starts]], axis=1)
        codes = np.where(np.isnan(values), len(gaps) + 1, np.searchsorted(gaps[:, 0], values))
        return cls(codes.astype(np.int16), gaps)

    def condition(self, name: str, start: int, end: int, is_truth: bool) -> str:
        """That the value is in the ranges from `start` up to, and not including, `end`."""
        low = roundest(*self.gaps[start - 1].tolist()) if start else None
        high = roundest(*self.gaps[end - 1].tolist()) if end <= len(self.gaps) else None
        if is_truth:
            return (
                name
                if low is not None
                else f"not ({name})"
                if high is not None
                else f"({name}) >= 0"
            )
        if high is None:
            return f"{name} >= -np.inf" if low is None else f"{name} > {low!r}"
        return f"{name} <= {high!r}" if low is None else f"{low!r} < {name} <= {high!r}"


def _grown(
    columns: dict[str, _Bins], features: Features, is_first: np.ndarray, aim: Aim
) -> OutputEvent:
    """The best event that starts from the best single condition for either data set."""
    runs, found = len(is_first) // 2, []
    for is_favoured in (is_first, ~is_first):
        rows, merit = np.arange(len(is_first)), -math.inf
        conditions: list[str] = []
        while len(conditions) < _MOST_CONDITIONS and columns:
            options = [
                (*_best_range(bins, rows, is_favoured, runs, aim), name)
                for name, bins in columns.items()
            ]
            gain, start, end, name = max(options, key=lambda option: option[0])
            codes = columns[name].codes[rows]
            inside = (start <= codes) & (codes < end)
            if conditions and (gain <= merit or _sorting(inside, is_favoured[rows]) < _SIGNIFICANT):
                break
            rows, merit = rows[inside], gain
            conditions.append(columns[name].condition(name, start, end, name in features.truths))
        first = int(is_first[rows].sum())
        found.append(
            OutputEvent(" and ".join(conditions) or "True", (first, len(rows) - first), merit)
        )
    return max(found, key=lambda event: (event.merit, not event.source.startswith("not")))


def _sorting(inside: np.ndarray, is_favoured: np.ndarray) -> float:
    """The deviations by which the two go together."""
    return float(np.nan_to_num(np.corrcoef(inside, is_favoured)[0, 1])) * math.sqrt(len(inside))


def _best_range(
    bins: _Bins, rows: np.ndarray, is_favoured: np.ndarray, runs: int, aim: Aim
) -> tuple[float, int, int]:
    size = len(bins.gaps) + 2
    counts = np.bincount(2 * bins.codes[rows] + is_favoured[rows], minlength=2 * size)
    totals = np.cumsum([[0, 0], *counts.reshape(size, 2)[:-1]], axis=0)
    starts, ends = np.triu_indices(size, 1)
    fewer, more = (totals[ends] - totals[starts]).T
    # A range with two ends has more ways to fit by chance, and one with none says the least.
    cuts = (starts > 0).astype(int) + (ends < size - 1)
    merits = aim.merit(more, fewer, runs, _CAUTION + 0.5 * (cuts == 2)) - 1e-6 * (cuts == 0)
    best = int(merits.argmax())
    return float(merits[best]), int(starts[best]), int(ends[best])


def _scores(
    columns: dict[str, np.ndarray], features: Features, is_first: np.ndarray, fitted: slice
) -> Iterator[tuple[str, np.ndarray]]:
    """Logistic regressions: on a step of each feature, and on the features themselves.

    Steps suit many small leaks that add up. Raw values suit noise that features share.
    """
    whole = {k: one[fitted] for k, one in columns.items() if np.isfinite(one[fitted]).mean() > 0.9}
    names = list(_screened(whole, is_first[fitted], _MOST_TERMS))
    surplus = [name for name in names if name in features.costly][_MOST_COSTLY:]
    names, truths = [name for name in names if name not in surplus], features.truths
    if len(names) < 2:
        return
    _, gaps = _best_cuts(np.array([whole[name] for name in names]), is_first[fitted])
    steps = {}
    for name, gap in zip(names, gaps.tolist(), strict=True):
        if all(map(math.isfinite, gap)):
            cut, values = roundest(*gap), columns[name]
            term = f"({name})" if name in truths else f"({name} > {cut!r})"
            steps[term] = np.where(
                np.isnan(values), np.nan, values > (0.5 if name in truths else cut)
            )
    raw = {f"({name})" if name in truths else name: columns[name] for name in names}
    for terms, strength in ((steps, 0.3), (raw, 1e4)):
        if score := _regression(terms, is_first, fitted, strength):
            yield score


def _regression(
    terms: dict[str, np.ndarray], is_first: np.ndarray, fitted: slice, strength: float
) -> tuple[str, np.ndarray] | None:
    from sklearn.linear_model import LogisticRegression  # It is slow to import.

    if len(terms) < 2:
        return None
    matrix = np.array([values[fitted] for values in terms.values()]).T
    usable = (np.abs(matrix) < 1e150).all(axis=1)
    matrix, target = matrix[usable], is_first[fitted][usable]
    if min(target.sum(), (~target).sum()) < 8:
        return None
    scales = np.where((spread := matrix.std(axis=0)) > 0, spread, np.inf)
    model = LogisticRegression(C=strength, solver="newton-cholesky", max_iter=20)
    sizes = model.fit((matrix - matrix.mean(axis=0)) / scales, target).coef_[0]
    weights = {
        term: float(f"{size / scale:.4g}")
        for term, size, scale in zip(terms, sizes, scales, strict=True)
        if abs(size) > 0.02 * np.abs(sizes).max()
    }
    if len(weights) < 2:
        return None
    written = " + ".join(f"{weight!r} * {term}" for term, weight in weights.items())
    return f"({written})", np.sum([w * terms[term] for term, w in weights.items()], axis=0)
