"""The test of an accountant, in words and as tables."""

import math
from dataclasses import fields

from dpaudit.core.events import Descent
from dpaudit.core.rounding import down
from dpaudit.reports import text, wording
from dpaudit.reports.rows import Comparison
from dpaudit.results.schema import AccountantTest, Answer


def title(search: AccountantTest) -> str:
    return {
        "violated": "Violated: the accountant reports too low an epsilon",
        "consistent": "Consistent: no counterexample was found",
        "inconclusive": "Inconclusive: too few of the accountant's answers could be tested",
        None: "",
    }[search.verdict]


def _label(answer: Answer, *hidden: str) -> str:
    """The setting, without the details of DP-SGD's descent."""
    hidden += (
        "curvature",
        *(f.name for f in fields(Descent) if "noise_multiplier" in answer.setting),
    )
    return ", ".join(f"{key} {value}" for key, value in answer.setting.items() if key not in hidden)


def _measured(search: AccountantTest) -> list[Answer]:
    return [a for a in search.answers if a.looseness is not None and math.isfinite(a.looseness)]


def explanation(search: AccountantTest) -> str:
    count, refuted = len(search.answers), sum(answer.refuted for answer in search.answers)
    observer = (
        "an observer of every step"
        if search.threat_model == "transcript"
        else "trained final models"
    )
    settings = "1 setting" if count == 1 else f"{count} settings"
    words = f"{search.accountant} was tested at {settings}, against {observer}."
    if (worst := search.counterexample) is None:
        if ratios := [answer.looseness or 0 for answer in _measured(search)]:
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
            f"{words} At {_label(worst, 'delta')}, its answers at the different deltas cannot all "
            f"be true: the attack's ROC lies above the curve that they impose together. {chance}"
        )
    assert worst.delta_lower is not None
    return (
        f"{words} It is refuted at {refuted}. For example, at {_label(worst)} it gives epsilon "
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


def table(search: AccountantTest) -> list[tuple[str, ...]]:
    """A header, and a row for each answer."""
    answers = search.answers
    keys = [k for k in answers[0].setting if len({repr(a.setting.get(k)) for a in answers}) > 1]
    rows = [(*keys, "claimed", "true, at least", "ratio", "outcome")]
    for a in answers:
        claimed = "-" if a.epsilon_claimed is None else f"{a.epsilon_claimed:.4f}"
        outcome = (
            "REFUTED" if a.refuted else (a.problem or "refuted jointly" * a.refuted_jointly)[:40]
        )
        ratio = "-" if a.looseness is None else f"{a.looseness:.4f}"
        rows.append(
            (
                *(str(a.setting.get(k)) for k in keys),
                claimed,
                down(a.epsilon_lower, 4),
                ratio,
                outcome,
            )
        )
    return rows


def summary(search: AccountantTest) -> str:
    rows = table(search)
    parts = [
        text.table(rows, range(len(rows[0]) - 1)),
        title(search),
        text.paragraph(explanation(search)),
    ]
    if search.counterexample and search.counterexample.replay:
        parts.append(f"Replay it with:\n{search.counterexample.replay}")
    return "\n\n".join(parts + text.remarks(search.warnings, search.findings))


def comparisons(search: AccountantTest) -> list[Comparison]:
    """The counterexample's figures, or else those of the answer that came closest to being one."""
    closest = min(_measured(search), key=lambda answer: answer.looseness or 0, default=None)
    answer = search.counterexample or closest
    if answer is None or answer.epsilon_claimed is None:
        return []
    which = "counterexample" if search.counterexample else "closest setting"
    claimed, least = f"{answer.epsilon_claimed:.4f}", f"at least {down(answer.epsilon_lower, 4)}"
    found = [Comparison(f"Epsilon at the {which}", claimed, least, _label(answer))]
    if answer.refuted and answer.delta_lower is not None:
        delta = answer.setting["delta"]
        times = f"at least {down(answer.delta_lower / delta, 2)} times that"
        found.append(Comparison("Delta at that epsilon", f"{delta:g}", times))
    return found


def significance(search: AccountantTest) -> str:
    return (
        "There is no single p-value. Each answer meets a lower bound, and all of those hold "
        f"together except with probability {search.false_alarm:g}."
    )
