"""Ask an accountant at many settings, and compare each answer with the truth's lower bound."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from dpaudit.core.events import Event
from dpaudit.game.progress import progress
from dpaudit.game.result import Answer
from dpaudit.game.sandbox import Failure, Sandbox
from dpaudit.refutation.lower_bounds import Floor

# Along each of these, with all else fixed, epsilon can only move the way of the sign.
_MONOTONE = {"noise_multiplier": -1, "noise_std": -1, "steps": 1, "delta": -1}


@dataclass(frozen=True)
class Case:
    event: Event
    delta: float
    floor: Callable[[], Floor] = dataclasses.field(compare=False)
    replay: str | None = dataclasses.field(compare=False)
    """The command that asks this question alone."""

    @property
    def setting(self) -> dict[str, Any]:
        return self.event.described() | {"delta": self.delta}


def ask(sandbox: Sandbox, questions: Sequence[Case], shown: bool) -> tuple[list[Answer], list[str]]:
    """The answers in order, and the findings."""
    pending = {(question.event, question.delta): question for question in questions}
    claims = {}
    with progress("Asking the accountant", 0, len(pending), shown) as advance:
        for key, claim in sandbox.map(pending):
            claims[key] = claim
            advance(1)
    sandbox.restart()
    answers = []
    with progress("Bounding the truth", 0, len(pending), shown) as advance:
        for key, question in pending.items():
            answers.append(_answer(question, claims[key]))
            advance(1)
    return answers, _problems(answers) + list(_not_monotone(answers))


def _answer(question: Case, claim: float | Failure) -> Answer:
    floor, problem = question.floor(), None
    least = floor.epsilon(question.delta)
    if isinstance(claim, Failure):
        problem = f"fails ({claim.message.splitlines()[-1].strip()[:200]})"
    elif math.isnan(claim):
        problem = "gives an epsilon that is not a number"
    else:
        delta = floor.delta(max(claim, 0.0)) if claim < math.inf else 0.0
        return Answer(
            setting=question.setting,
            epsilon_claimed=claim,
            epsilon_lower=least,
            delta_lower=delta,
            looseness=claim / least if least > 0 else None,
            refuted=delta > question.delta * (1 + 1e-6),  # Beyond any root finder's tolerance.
            problem="gives a negative epsilon" if claim < 0 else None,
            replay=question.replay,
        )
    return Answer(
        setting=question.setting, epsilon_lower=least, problem=problem, replay=question.replay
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
    """The first example along each axis."""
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
