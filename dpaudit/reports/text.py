"""Results as plain text, for the terminal."""

import shutil
import textwrap
from collections.abc import Iterable, Sequence

from dpaudit.reports import wording
from dpaudit.results.schema import Collection, Outcome


def paragraph(words: str) -> str:
    width = min(100, shutil.get_terminal_size((100, 24)).columns)
    return textwrap.fill(words, width, break_long_words=False, break_on_hyphens=False)


def table(rows: Iterable[Sequence[str]], right: Sequence[int] = (1,)) -> str:
    """Aligned columns, those at the positions `right` flush right."""
    columns = [
        [(cell.rjust if i in right else cell.ljust)(max(map(len, column))) for cell in column]
        for i, column in enumerate(zip(*rows, strict=True))
    ]
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def figures(rows: Iterable[wording.Row]) -> str:
    return table((row.name, row.value, row.note) for row in rows)


def remarks(warnings: Iterable[str], findings: Iterable[str]) -> list[str]:
    notes = [f"Finding: {words}" for words in findings]
    return [paragraph(note) for note in notes + [f"Warning: {words}" for words in warnings]]


def summary(result: Outcome | Collection) -> str:
    parts = [wording.title(result), paragraph(wording.explanation(result))]
    if isinstance(result, Outcome):
        if result.probes:
            parts.append(table([wording.PROBE_COLUMNS, *wording.probe_rows(result)], range(2, 5)))
        if result.inspections:
            parts.append(table([wording.INSPECTION_COLUMNS, *wording.inspection_rows(result)], ()))
        parts.append(figures(wording.rows(result)))
    else:
        cells = [wording.POINT_COLUMNS, *wording.point_rows(result)]
        parts += [table(cells, right=range(2, 6)), paragraph(wording.POINT_NOTE)]
    parts += map(paragraph, wording.what_was_read(result))
    return "\n\n".join(parts + remarks(result.warnings, result.findings))
