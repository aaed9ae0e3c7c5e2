"""The series that a gap plot can show, each with its label and its look."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dpaudit.core.errors import AuditError, suggestion
from dpaudit.reports import canvas, wording
from dpaudit.reports.arrangement import Panel
from dpaudit.results.schema import Outcome, Stop

_NOTABLY = 1.15  # By default, an accountant is drawn only if it is this much looser somewhere.


@dataclass(frozen=True)
class Series:
    name: str
    label: str
    value: Callable[[Outcome | Stop, Outcome], float | None]
    """Its value at a point of an audit."""
    colour: str
    line: str
    marker: str = ""

    def repeats(self, panel: Panel) -> np.ndarray:
        """[repeats, places]: its values in a panel, ascending, with NaN where it has none."""
        found = [list(map(self.value, one.points, one.outcomes)) for one in (panel, *panel.others)]
        return np.sort(np.array(found, float), axis=0)

    def values(self, panel: Panel) -> np.ndarray:
        """The median repeat's. Of two middle ones it is the safer, so that a bound stays one."""
        is_upper = self.name in ("upper", "accountants", "most_used")
        return self.repeats(panel)[(len(panel.others) + is_upper) // 2]


NAMES = (
    *("upper", "accountants", "most_used", "heuristics", "claimed"),
    *("ceiling", "attainable", "gaussian", "clopper_pearson", "lower"),
)


def chosen(names: Sequence[str] | str | None, panels: Sequence[Panel]) -> list[Series]:
    """The series with these `names`, or by default those that add something to the picture."""
    names = [names] if isinstance(names, str) else names
    for name in names or ():
        if name not in NAMES:
            raise AuditError(f"series: there is no {name!r}. {suggestion(str(name), NAMES)}")
    values = {one: np.concatenate([one.values(p) for p in panels]) for one in _all(panels)}
    upper = next(iter(values.values()))

    def is_wanted(one: Series) -> bool:
        if names is not None:
            return one.name in names
        if one.name == "accountants":
            earlier = itertools.takewhile(lambda other: other is not one, values)
            repeats = any(np.allclose(values[one], values[other], 1e-3) for other in earlier)
            return bool((values[one] > _NOTABLY * upper).any()) and not repeats
        if one.name == "claimed":
            return not (np.isclose(values[one], upper, rtol=5e-3) | np.isnan(values[one])).all()
        if one.name == "heuristics":
            return not (np.isclose(values[one], upper, rtol=1e-3) | np.isnan(values[one])).all()
        return one.name in ("upper", "attainable", "gaussian", "lower")

    return [one for one in values if is_wanted(one) and not np.isnan(values[one]).all()]


def _all(panels: Sequence[Panel]) -> Iterator[Series]:
    points = [point for panel in panels for point in panel.points]
    outcomes = [outcome for panel in panels for outcome in panel.outcomes]
    upper = "Upper bound"
    if any(map(wording.spares_a_record, outcomes)):
        upper = "The canary's upper bound"
    if any(map(wording.is_assumed, outcomes)):
        upper += ", if as claimed"
    names = list(dict.fromkeys(name for point in points for name in point.upper_bounds))
    tightest = [n for n in names if all(_is_tightest(n, point) for point in points)]
    whose = f": {wording.accountant(tightest[0])}" if tightest else ": the tightest"
    yield Series("upper", upper + whose, lambda p, _: p.epsilon_upper, canvas.RED, "-")
    colours = itertools.cycle([canvas.PINK, canvas.BROWN, canvas.PURPLE, canvas.ORANGE, canvas.SKY])
    for name, colour in zip((n for n in names if n not in tightest[:1]), colours, strict=False):
        label = f"{upper}: {wording.accountant(name)}"
        yield Series("accountants", label, _entry("upper_bounds", name), colour, "-.")
    label = "Upper bound for the most-used record"
    if any("public-statistics" in one.upper_conditions for one in outcomes):
        label += ", if the statistics are public"
    yield Series("most_used", label, lambda p, _: p.epsilon_upper_most_used, canvas.BROWN, ":")
    heuristics = dict.fromkeys(name for point in points for name in point.heuristics)
    for name, marker in zip(heuristics, itertools.cycle("+1234")):
        label = f"Not a bound: {wording.accountant(name)}"
        yield Series("heuristics", label, _entry("heuristics", name), "#333333", ":", marker)
    yield Series("claimed", "Claimed", _claimed, "black", "", "X")
    label = "Had the attack never erred (not a target)"
    yield Series("ceiling", label, lambda p, _: p.epsilon_ceiling, canvas.GREY, ":")
    label = "Best attack on as many models, if the upper bound is exact (estimate)"
    yield Series("attainable", label, lambda p, _: p.epsilon_attainable, "#444444", "--")
    label = "Lower bound only if the curve is Gaussian"
    yield Series("gaussian", label, _gaussian, canvas.GREEN, ":", "^")
    label = "Lower bound: Clopper-Pearson"
    yield Series(
        "clopper_pearson", label, lambda p, _: p.epsilon_clopper_pearson, canvas.SKY, "-", "s"
    )
    yield Series("lower", "Lower bound", lambda p, _: p.epsilon_lower, canvas.BLUE, "-", "o")


def _is_tightest(name: str, point: Outcome | Stop) -> bool:
    return point.upper_bounds.get(name, math.nan) <= 1.0001 * (point.epsilon_upper or 0)


def _entry(field: str, name: str) -> Callable[[Outcome | Stop, Outcome], float]:
    return lambda point, _: getattr(point, field).get(name, math.nan)


def _claimed(point: Outcome | Stop, outcome: Outcome) -> float | None:
    """The claim is about the final models only."""
    is_final = isinstance(point, Outcome) or point is outcome.trajectory[-1]
    return outcome.claim.epsilon if outcome.claim and is_final else None


def _gaussian(point: Outcome | Stop, outcome: Outcome) -> float | None:
    return point.epsilon_gaussian if wording.shows_gaussian(outcome) else None
