"""The test of an accountant."""

import math
from dataclasses import dataclass, fields

from dpaudit.core.events import Descent
from dpaudit.core.rounding import down
from dpaudit.reports import wording
from dpaudit.reports.routes.base import Scope, Text
from dpaudit.results.schema import AccountantTest, Answer


@dataclass(frozen=True)
class AccountantText(Text):
    result: AccountantTest

    def explanation(self) -> str:
        return _explanation(self.result)

    def scope(self) -> Scope:
        answers = self.result.answers
        finite = sum(answer.epsilon_claimed not in (None, math.inf) for answer in answers)
        against = "a lower bound for an observer of every step"
        if self.result.threat_model != "transcript":
            against = "an attack on the final weights of trained models"
        return Scope(
            [f"Finite answers at {finite} of {len(answers)} settings, against {against}."],
            ["Any other setting.", "Whether real training meets the accountant's premises."],
        )


def label(answer: Answer, *hidden: str) -> str:
    """The setting, without the details of DP-SGD's descent."""
    hidden += (
        "curvature",
        *(f.name for f in fields(Descent) if "noise_multiplier" in answer.setting),
    )
    return ", ".join(f"{key} {value}" for key, value in answer.setting.items() if key not in hidden)


def measured(search: AccountantTest) -> list[Answer]:
    return [a for a in search.answers if a.looseness is not None and math.isfinite(a.looseness)]


def _explanation(search: AccountantTest) -> str:
    count, refuted = len(search.answers), sum(answer.refuted for answer in search.answers)
    observer = (
        "an observer of every step"
        if search.threat_model == "transcript"
        else "trained final models"
    )
    settings = "1 setting" if count == 1 else f"{count} settings"
    words = f"{search.accountant} was tested at {settings}, against {observer}."
    if (worst := search.counterexample) is None:
        if ratios := [answer.looseness or 0 for answer in measured(search)]:
            spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
            words += f" Its epsilon is {spread} times our lower bound on the true one."
        ending = search.cause or "This is no proof that it is right elsewhere."
        return f"{words} {ending} {_power(search)}".strip()
    chance = (
        f"A right accountant would be refuted in at most {wording.percent(search.false_alarm)} of "
        "such searches."
    )
    if not worst.refuted:
        return (
            f"{words} At {label(worst, 'delta')}, its answers at the different deltas cannot all "
            f"be true: the attack's ROC lies above the curve that they impose together. {chance}"
        )
    assert worst.delta_lower is not None
    return (
        f"{words} It is refuted at {refuted}. For example, at {label(worst)} it gives epsilon "
        f"{worst.epsilon_claimed:.6g}, where the true delta is at least "
        f"{down(worst.delta_lower / worst.setting['delta'])} times the one asked for, and the true "
        f"epsilon at least {down(worst.epsilon_lower)}. {chance}"
    )


def _power(search: AccountantTest) -> str:
    if search.detectable_noise_ratio is None:
        return ""
    needed = f"about {search.models_needed:,}" if search.models_needed else "no number of"
    words = "By our estimate it would have missed even a very large error."
    if search.detectable_noise_ratio > 0:
        words = (
            "At its weakest setting, we estimate that it would catch an accountant which assumed "
            f"{1 / search.detectable_noise_ratio:.2f} times the real noise, four times in five."
        )
    return (
        f"The test rests on {search.models:,} trained models. {words} A verdict needs a factor of "
        f"2 or less, which {needed} models would give at each setting."
    )
