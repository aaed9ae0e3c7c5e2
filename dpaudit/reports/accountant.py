"""The test of an accountant, as tables."""

from dpaudit.core.rounding import down
from dpaudit.reports import routes, text
from dpaudit.reports.routes.accountant import label, measured
from dpaudit.reports.rows import Comparison, table_row
from dpaudit.results.schema import AccountantTest


def title(search: AccountantTest) -> str:
    return {
        "violated": "Violated: the accountant reports too low an epsilon",
        "consistent": "Consistent: no counterexample was found",
        "inconclusive": "Inconclusive: too few of the accountant's answers could be tested",
        None: "",
    }[search.verdict]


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
        setting, least = (str(a.setting.get(k)) for k in keys), down(a.epsilon_lower, 4)
        is_refuted = a.refuted or a.refuted_jointly
        rows.append(table_row(*setting, claimed, least, ratio, outcome, failed=is_refuted))
    return rows


def summary(search: AccountantTest) -> str:
    rows = table(search)
    parts = [
        text.table(rows, range(len(rows[0]) - 1)),
        title(search),
        text.paragraph(routes.of(search).explanation()),
    ]
    if search.counterexample and search.counterexample.replay:
        parts.append(f"Replay it with:\n{search.counterexample.replay}")
    return "\n\n".join(parts + text.remarks(search.warnings, search.findings))


def comparisons(search: AccountantTest) -> list[Comparison]:
    """The counterexample's figures, or else those of the answer that came closest to being one."""
    closest = min(measured(search), key=lambda answer: answer.looseness or 0, default=None)
    answer = search.counterexample or closest
    if answer is None or answer.epsilon_claimed is None:
        return []
    which = "counterexample" if search.counterexample else "closest setting"
    claimed, least = f"{answer.epsilon_claimed:.4f}", f"at least {down(answer.epsilon_lower, 4)}"
    found = [Comparison(f"Epsilon at the {which}", claimed, least, label(answer))]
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
