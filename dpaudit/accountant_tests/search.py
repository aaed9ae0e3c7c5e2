"""Ask an accountant at many settings, and compare each answer with the truth's lower bound."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from dpaudit.accountant_tests.lower_bounds import LowerBound
from dpaudit.core.events import Event
from dpaudit.execution.executor import Executor, Failure
from dpaudit.execution.progress import progress
from dpaudit.results.schema import Answer

# Along each of these, with all else fixed, epsilon can only move the way of the sign.
_MONOTONE = {"noise_multiplier": -1, "noise_std": -1, "steps": 1, "delta": -1}


@dataclass(frozen=True)
class Case:
    """One setting at which the accountant is asked, and how to bound the truth there."""

    event: Event
    delta: float
    lower_bound: Callable[[], LowerBound] = dataclasses.field(compare=False)
    replay: str | None = dataclasses.field(compare=False)
    """The command that tests this case alone."""

    @property
    def setting(self) -> dict[str, Any]:
        return self.event.described() | {"delta": self.delta}


def ask(executor: Executor, cases: Sequence[Case], shown: bool) -> tuple[list[Answer], list[str]]:
    """Ask at every case, and return the answers in order and the findings."""
    pending = {(case.event, case.delta): case for case in cases}
    claims = {}
    with progress("Asking the accountant", 0, len(pending), shown) as advance:
        for key, claim in executor.map(pending):
            claims[key] = claim
            advance(1)
    executor.restart()
    answers = []
    with progress("Bounding the truth", 0, len(pending), shown) as advance:
        for key, case in pending.items():
            answers.append(_answer(case, claims[key]))
            advance(1)
    return answers, _problems(answers) + list(_not_monotone(answers))


def _answer(case: Case, claim: float | Failure) -> Answer:
    lower_bound, problem = case.lower_bound(), None
    least = lower_bound.epsilon(case.delta)
    if isinstance(claim, Failure):
        problem = f"fails ({claim.message.splitlines()[-1].strip()[:200]})"
    elif math.isnan(claim):
        problem = "gives an epsilon that is not a number"
    else:
        delta = lower_bound.delta(max(claim, 0.0)) if claim < math.inf else 0.0
        return Answer(
            tested=claim < math.inf,
            setting=case.setting,
            epsilon_claimed=claim,
            epsilon_lower=least,
            delta_lower=delta,
            looseness=claim / least if least > 0 else None,
            refuted=delta > case.delta * (1 + 1e-6),  # Beyond any root finder's tolerance.
            problem="gives a negative epsilon" if claim < 0 else None,
            replay=case.replay,
        )
    return Answer(
        setting=case.setting, epsilon_lower=least, tested=False, problem=problem, replay=case.replay
    )


def _words(setting: dict[str, Any]) -> str:
    return ", ".join(
        f"{key} {value}" for key, value in setting.items() if key in (*_MONOTONE, "sample_rate")
    )


def _problems(answers: list[Answer]) -> list[str]:
    places: dict[str, list[Answer]] = {}
    for answer in answers:
        if answer.problem:
            places.setdefault(answer.problem, []).append(answer)
    return [
        f"The accountant {problem} at {_words(found[0].setting)}"
        + (f", and at {len(found) - 1} more." if found[1:] else ".")
        for problem, found in places.items()
    ]


def _not_monotone(answers: list[Answer]) -> Iterable[str]:
    """Yield the first example along each axis of an epsilon that moves the wrong way."""
    known = [(a.setting, a.epsilon_claimed) for a in answers if a.epsilon_claimed is not None]
    for key, sign in _MONOTONE.items():
        for (first, before), (second, after) in itertools.permutations(known, 2):
            differing = [name for name in first if first[name] != second.get(name)]
            if (
                differing == [key]
                and sign * (second[key] - first[key]) > 0
                and after < 0.999 * before - 1e-6
            ):
                yield (
                    f"Epsilon is not monotone in {key}: it is {before:.4g} at {_words(first)}, "
                    f"but only {after:.4g} with {key} {second[key]}."
                )
                break
