"""How a sweep's points are dealt to a figure's panels, and to the places along their axis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dpaudit.core.errors import AuditError, suggestion
from dpaudit.reports import wording
from dpaudit.results.schema import REPEAT, Outcome, Stop

MOST_PANELS = 12


@dataclass(frozen=True)
class Panel:
    """Some points, and their places along the axis called `axis`."""

    title: str
    axis: str
    places: list[Any]
    points: Sequence[Outcome | Stop]
    outcomes: Sequence[Outcome]
    """The audit that each point belongs to."""
    others: Sequence["Panel"] = ()
    """The same places in each further repeat."""

    @property
    def is_numeric(self) -> bool:
        return all(type(place) in (int, float) for place in self.places)

    @classmethod
    def over_steps(cls, title: str, outcome: Outcome, *repeats: Outcome) -> "Panel":
        stops, others = outcome.trajectory, [cls.over_steps(title, one) for one in repeats]
        places = [stop.steps for stop in stops]
        return cls(title, "training steps", places, stops, [outcome] * len(stops), others)

    @classmethod
    def of_all(cls, outcomes: Sequence[Outcome]) -> "Panel":
        names = [wording.label(outcome.swept) for outcome in outcomes]
        return cls("", "", names, outcomes, outcomes)


def over_repeats(
    outcomes: Sequence[Outcome], deal: Callable[[Sequence[Outcome]], list[Panel]]
) -> list[Panel]:
    """The panels that `deal` makes of the first repeat, each with those of the others."""
    repeats: dict[Any, list[Outcome]] = {}
    for outcome in outcomes:
        swept = dict(outcome.swept)
        repeats.setdefault(swept.pop(REPEAT, 1), []).append(
            outcome.model_copy(update={"swept": swept})
        )
    if len(repeats) == 1 or len(set(map(len, repeats.values()))) > 1:
        return deal(outcomes)
    dealt = zip(*map(deal, repeats.values()), strict=True)
    return [replace(first, others=others) for first, *others in dealt]


def arrange(outcomes: Sequence[Outcome], axis: str | None = None) -> list[Panel]:
    """The swept setting `axis` goes along the axis, and the others make panels.

    By default it is the one with the most values, or a numeric one unless that makes many panels.
    """
    keys = list(outcomes[0].swept)
    if axis is not None and axis not in keys:
        raise AuditError(f"x: {axis!r} is not swept. {suggestion(axis, keys)}")
    if len(outcomes) == 1 or not keys:
        is_curve = len(outcomes) == 1 and len(outcomes[0].trajectory) > 1
        return [Panel.over_steps("", outcomes[0]) if is_curve else Panel.of_all(outcomes)]

    def merit(key: str) -> tuple[bool, int]:
        values = [outcome.swept.get(key) for outcome in outcomes]
        count = len(set(map(str, values)))
        return count > 1 and all(type(value) in (int, float) for value in values), count

    if axis is None:
        axis = max(keys, key=merit)
        if len(outcomes) > MOST_PANELS / 2 * merit(axis)[1]:
            axis = max(keys, key=lambda key: merit(key)[::-1])
    groups: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        others = {key: value for key, value in outcome.swept.items() if key != axis}
        groups.setdefault(wording.label(others), []).append(outcome)
    if len(groups) == len(outcomes) or len(groups) > MOST_PANELS:
        return [Panel.of_all(outcomes)]
    if merit(axis)[0]:
        groups = {title: sorted(g, key=lambda o: o.swept[axis]) for title, g in groups.items()}
    name = "" if axis == "case" else wording.setting(axis)
    return [Panel(t, name, [o.swept.get(axis) for o in g], g, g) for t, g in groups.items()]
