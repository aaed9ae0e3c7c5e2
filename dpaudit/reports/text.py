"""Results as plain text, for the terminal."""

import shutil
import textwrap
from collections.abc import Iterable, Sequence

from dpaudit.core.errors import clipped
from dpaudit.reports import routes, rows, wording
from dpaudit.results.schema import Collection, Outcome

_LONGEST_LISTING = 3000


def paragraph(words: str) -> str:
    width = min(100, shutil.get_terminal_size((100, 24)).columns)
    return textwrap.fill(words, width, break_long_words=False, break_on_hyphens=False)


def table(lines: Iterable[Sequence[str]], right: Sequence[int] = (1,)) -> str:
    """Aligned columns, those at the positions `right` flush right."""
    columns = [
        [(cell.rjust if i in right else cell.ljust)(max(map(len, column))) for cell in column]
        for i, column in enumerate(zip(*lines, strict=True))
    ]
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def figures(found: Iterable[rows.Row]) -> str:
    return table((row.name, row.value, row.note) for row in found)


def remarks(warnings: Iterable[str], findings: Iterable[str]) -> list[str]:
    notes = [f"Finding: {words}" for words in findings]
    return [paragraph(note) for note in notes + [f"Warning: {words}" for words in warnings]]


def compared(comparisons: Iterable[rows.Comparison]) -> str:
    cells = [(one.name, one.claimed, one.found, one.note) for one in comparisons]
    return table([("", "Claimed", "Found", ""), *cells], right=())


def _listing(code: str) -> str:
    if len(code) > _LONGEST_LISTING:
        return "    Run witness.py from the result's folder, or result.witness.code."
    return textwrap.indent(code.rstrip(), "    ")


def briefly(result: Outcome) -> str:
    """The verdict and its cause, in a few lines."""
    lines = [wording.title(result), paragraph(result.cause or routes.of(result).explanation())]
    if result.verdict == "violated":
        lines += [paragraph(f"{k}: {clipped(v, 200)}") for k, v in wording.witness(result)]
    return "\n".join(lines)


def summary(result: Outcome | Collection) -> str:
    parts = [wording.title(result), paragraph(routes.of(result).explanation())]
    if isinstance(result, Outcome):
        parts += [compared(rows.comparisons(result)), paragraph(rows.significance(result))]
        parts.append(
            "\n".join(paragraph(f"{k}: {clipped(v, 400)}") for k, v in wording.witness(result))
        )
        if result.witness and result.verdict == "violated":
            parts.append(f"To see it again:\n\n{_listing(result.witness.code)}")
        if result.premises:
            parts.append(table([rows.PREMISE_COLUMNS, *rows.premise_rows(result)], ()))
        if result.probes:
            parts.append(table([rows.PROBE_COLUMNS, *rows.probe_rows(result)], range(2, 5)))
        if result.inspections:
            parts.append(table([rows.INSPECTION_COLUMNS, *rows.inspection_rows(result)], ()))
        parts += [paragraph(wording.gap(result)), figures(rows.further(result))]
    else:
        count = len(columns := rows.point_columns(result))
        figures_at = range(count - len(rows.POINT_FIGURES), count)
        parts.append(table([columns, *rows.point_rows(result)], figures_at))
        parts.append("\n".join(map(paragraph, rows.point_notes(result))))
        parts.append(paragraph(rows.significance(result)))
        causes = dict.fromkeys(point.cause for point in result.points if point.cause)
        parts += [paragraph(f"Why an audit is not consistent: {cause}") for cause in [*causes][:3]]
    parts += map(paragraph, wording.what_was_read(result))
    return "\n\n".join(filter(None, parts + remarks(result.warnings, result.findings)))
