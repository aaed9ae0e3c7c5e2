"""A result as a table with a row for each audit: a data frame, CSV or LaTeX."""

import csv
import io
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dpaudit.reports import rows, wording
from dpaudit.results import files
from dpaudit.results.schema import Collection, Outcome, Stop

_BOUNDS = ("epsilon_lower", "epsilon_clopper_pearson", "mu_lower", "epsilon_gaussian")
_OTHERS = ("p_value", "detectable_noise_ratio", "auc", "apparent_noise_multiplier")
_CSV_MARK, _TEX_MARK = "epsilon_claimed,epsilon_lower,", "% A summary by dpaudit."
_TEX = {
    **{mark: f"\\{mark}" for mark in "#$%&_{}"},
    **{mark: f"{{{mark}}}" for mark in "[]*-'"},  # These could join what is beside them.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
}


def records(outcomes: Sequence[Outcome], steps: bool = False) -> list[dict[str, Any]]:
    """One record for each audit, or with `steps` for each of its lengths of training."""
    keys = dict.fromkeys(key for one in outcomes for key in one.swept)
    found = []
    for one in outcomes:
        swept = {key: one.swept.get(key) for key in keys}
        levels = {"models": one.models, "delta": one.delta, "confidence": one.confidence}
        if steps:
            found += [swept | {"steps": s.steps} | levels | _bounds(s, one) for s in one.trajectory]
            continue
        claimed = {"epsilon_claimed": one.claim and one.claim.epsilon}
        others = {name: getattr(one, name) for name in _OTHERS}
        others["accuracy"] = one.accuracy and one.accuracy.mean
        found.append(
            swept | {"verdict": one.verdict} | levels | claimed | _bounds(one, one) | others
        )
    return found


def _bounds(point: Outcome | Stop, outcome: Outcome) -> dict[str, Any]:
    found = {n: getattr(point, n) if wording.has_bounds(outcome) else None for n in _BOUNDS}
    return found | {
        "epsilon_gaussian_condition": outcome.epsilon_gaussian_condition,
        "epsilon_attainable": point.epsilon_attainable,
        "epsilon_upper": point.epsilon_upper,
    }


def as_csv(result: Collection) -> str:
    """Numbers in full. Text that a spreadsheet would run as a formula gets an apostrophe."""

    def inert(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell)
        return f"'{cell}" if is_formula else cell

    found, text = records(result.points), io.StringIO()
    csv.writer(text).writerows(map(inert, row) for row in [found[0], *(r.values() for r in found)])
    return text.getvalue()


def as_tex(result: Collection) -> str:
    """A tabular and its notes, with bounds rounded outwards. It needs no package."""

    def escaped(words: str) -> str:
        return "".join(_TEX.get(c, c) if c.isprintable() else " " for c in words)

    columns, count = rows.point_columns(result), len(rows.POINT_FIGURES)
    header, *body = (
        " & ".join(map(escaped, cells)) + r" \\" for cells in (columns, *rows.point_rows(result))
    )
    notes = " ".join(map(escaped, rows.point_notes(result)))
    table = [
        rf"\begin{{tabular}}{{{'l' * (len(columns) - count)}{'r' * count}}}",
        r"\hline",
        header,
        r"\hline",
        *body,
        r"\hline",
    ]
    ending = [r"\end{tabular}", "", rf"{{\footnotesize {notes}\par}}"]
    return "\n".join([_TEX_MARK, *table, *ending]) + "\n"


def write(result: Collection, folder: Path) -> None:
    """Write `summary.csv` and `summary.tex`, unless the user has put a file of that name there."""
    for name, make, mark in (
        ("summary.csv", as_csv, _CSV_MARK),
        ("summary.tex", as_tex, _TEX_MARK),
    ):
        if (path := folder / name).is_file() and mark.encode() not in path.read_bytes():
            print(f"Warning: {path} is not dpaudit's, and was left as it is.", file=sys.stderr)
        else:
            files.write(path, make(result))
