"""What an audit tested and what it did not, in a few lines each, for a reviewer."""

import math
from dataclasses import dataclass

from dpaudit.reports import wording
from dpaudit.results.schema import BLACK_BOX, AccountantTest, Collection, Outcome

_OBSERVERS = {
    "final-model": "sees only the final weights",
    "known-directions": "sees the final weights and each step's random directions",
    "transcript": "sees every step's noisy sum",
}
_BEFORE = "Preprocessing, tuning and model selection on private data."
_STRONGER = "Other records, and stronger attacks than this one."


@dataclass(frozen=True)
class Scope:
    tested: list[str]
    untested: list[str]


def of(result: Outcome | Collection | AccountantTest) -> Scope:
    if isinstance(result, AccountantTest):
        return _of_accountant(result)
    if isinstance(result, Outcome):
        return _of_outcome(result)
    each = [_of_outcome(point) for point in result.points]
    tested = list(dict.fromkeys(words for one in each for words in one.tested))
    untested = list(dict.fromkeys(words for one in each for words in one.untested))
    count = f"{len(each)} settings, each by an audit of its own:"
    return Scope([count, *tested], [*untested, "Any setting between or beyond those."])


def _of_outcome(result: Outcome) -> Scope:
    if result.kind == "run":
        observer = _OBSERVERS.get(result.threat_model, result.threat_model)
        return Scope(
            [
                f"{result.models:,} models that dpaudit trained, each with or without a canary by "
                f"a fair coin, under {result.adjacency} adjacency.",
                f"An attack that {observer}.",
            ],
            ["Any other implementation of this mechanism, such as a training script.", _STRONGER],
        )
    if result.threat_model == BLACK_BOX:
        pairs = (
            "the given pairs" if result.adjacency == "given" else "the pairs that a search tried"
        )
        return Scope(
            [f"Whatever the function returns or raises, on {pairs}."],
            [
                "Other pairs, events too rare for these runs, and stronger attacks than this one.",
                "Its running time, what it prints or writes, and the last bits of its floats.",
                _BEFORE,
            ],
        )
    if result.method == "paired-runs":
        is_marked = result.premises["preprocessing"] != "not-checked"
        return Scope(
            [
                f"The script itself, on its own model and data, in {result.models} runs.",
                "Its weights on other records, with every noised value held the same.",
            ],
            [
                "Tuning, and what was spent on weights that it loads." if is_marked else _BEFORE,
                "Paths that these runs did not take, and whatever else the script releases.",
                "Membership inference: this audit gives no lower bound on epsilon.",
            ],
        )
    if wording.is_inspection(result):
        return Scope(
            [
                "The script itself, on its own model and data.",
                f"The {len(result.inspections)} premises of its accountant in the table above.",
            ],
            [
                _BEFORE,
                "Paths that this run did not take, and whatever else the script releases.",
                "Membership inference: this audit gives no lower bound on epsilon.",
            ],
        )
    if result.probes:
        return Scope(
            [f"The code's final models on crafted records, by {len(result.probes)} probes."],
            ["The code on its real model and data, or with other settings.", _BEFORE],
        )
    if result.gauge:
        return Scope(
            [
                f"The noise on {result.gauge.weights:,} added weights, against the push of "
                f"{result.gauge.records:,} planted records, in one trained model."
            ],
            [
                "The noise on the model's other tensors, and the clipping of real records.",
                "The sampling rate and steps apart from the noise, and how batches were drawn.",
                _BEFORE,
            ],
        )
    count = result.members + result.non_members
    if result.kind == "estimate":
        return Scope(
            ["How well the given scores or guesses tell members from non-members."],
            [
                "How they were made, and whether membership was drawn as the bounds assume.",
                _STRONGER,
            ],
        )
    return Scope(
        [f"Membership inference on {count:,} records of one trained model."], [_STRONGER, _BEFORE]
    )


def _of_accountant(search: AccountantTest) -> Scope:
    answered = sum(answer.epsilon_claimed not in (None, math.inf) for answer in search.answers)
    against = "a lower bound for an observer of every step"
    if search.threat_model != "transcript":
        against = "an attack on the final weights of trained models"
    return Scope(
        [f"Finite answers at {answered} of {len(search.answers)} settings, against {against}."],
        ["Any other setting.", "Whether real training meets the accountant's premises."],
    )
