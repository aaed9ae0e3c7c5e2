"""The test of an accountant, in words and as a page."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from dpaudit.core.events import Descent
from dpaudit.core.rounding import down
from dpaudit.reports import page, text, wording
from dpaudit.results import files
from dpaudit.results.schema import Answer, Search


def title(search: Search) -> str:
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


def explanation(search: Search) -> str:
    count, refuted = len(search.answers), sum(answer.refuted for answer in search.answers)
    observer = (
        "an observer of every step"
        if search.threat_model == "transcript"
        else "trained final models"
    )
    settings = "1 setting" if count == 1 else f"{count} settings"
    words = f"{search.accountant} was tested at {settings}, against {observer}."
    if (worst := search.counterexample) is None:
        ratios = [answer.looseness for answer in search.answers if answer.looseness is not None]
        if ratios:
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


def _power(search: Search) -> str:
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


def table(search: Search) -> list[tuple[str, ...]]:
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


def summary(search: Search) -> str:
    rows = table(search)
    parts = [
        text.table(rows, range(len(rows[0]) - 1)),
        title(search),
        text.paragraph(explanation(search)),
    ]
    if search.counterexample and search.counterexample.replay:
        parts.append(f"Replay it with:\n{search.counterexample.replay}")
    return "\n\n".join(parts + text.remarks(search.warnings, search.findings))


def figure(searches: list[Search]) -> Any:
    """Each answer's ratio to the truth, against the true epsilon."""
    from dpaudit.reports import canvas

    result, grid = canvas.panels([search.accountant for search in searches], share=True)
    for search, axes in zip(searches, grid, strict=True):
        axes.axhline(1, color=canvas.GREY, linestyle=":", label="Equal to the lower bound")
        for refuted, look in (
            (False, (canvas.BLUE, "o", "Not refuted")),
            (True, (canvas.RED, "x", "Refuted")),
        ):
            shown = [a for a in search.answers if a.refuted == refuted and a.looseness is not None]
            ratios = [min(max(a.looseness or 0, 0), 2) for a in shown]
            axes.plot(
                [a.epsilon_lower for a in shown], ratios, look[1], color=look[0], label=look[2]
            )
        if any(answer.looseness is not None for answer in search.answers):
            axes.set_xscale("log")
            canvas.plain_ticks(axes.xaxis)
        axes.set_xlabel("lower bound on the true epsilon")
    result.supylabel("claimed over that bound (2 or more is drawn at 2)", fontsize=10)
    canvas.legend(result)
    return result


def write(search: Search, folder: Path) -> Path:
    from dpaudit.reports import canvas

    with canvas.style():
        images = page.save_figures({"gap": figure([search])}, folder)
    words = {"heading": title(search), "explanation": explanation(search), "rows": table(search)}
    files.write(
        folder / "report.html", page.fill("accountant.html", result=search, images=images, **words)
    )
    return folder / "report.html"
