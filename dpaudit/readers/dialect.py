"""Working out how a delimited text file was saved, from its first lines."""

import csv
import math
import re
from collections import Counter
from dataclasses import dataclass

from dpaudit.core.errors import AuditError, clipped
from dpaudit.readers import cells
from dpaudit.readers.columns import Format

_SEPARATORS = "\t;|,: "  # In order of preference: a comma may be a decimal mark instead.
_TITLE_ROWS = 40


@dataclass(frozen=True)
class Dialect:
    separator: str
    """A space stands for any run of white space."""
    skipped: int
    """The lines before the first row of data."""
    names: list[str] | None
    width: int
    decimals: list[str]
    """Each column's decimal mark."""
    notes: list[str]


def sniff(lines: list[str], source: str, form: Format) -> Dialect:
    separator = _separator(lines, form.one_column)
    rows = {i: row for i, line in enumerate(lines) if any(row := _split(line, separator))}
    if not rows:
        raise AuditError(f"{source} is empty.")
    body = list(rows.values())[len(rows) // 2 :]
    width = Counter(map(len, body)).most_common(1)[0][0]
    sample = list(zip(*(row for row in body if len(row) == width), strict=True))
    for i in list(rows)[:_TITLE_ROWS]:
        if comment := re.match(r"#+ *([^\s,;#].*)", lines[i]):  # As `np.savetxt` writes a header.
            ways = [_split(comment[1], mark) for mark in separator + _SEPARATORS]
            rows[i] = next((way for way in ways if len(way) == width), [lines[i]])
    header, first, notes = _header(rows, sample), _first_data_line(rows, sample), []
    if form.header is not None:
        header = (first if header is None else header) if form.header else None
    elif header is None and _is_numbering(rows[first], sample):
        are_names = form.numbered or _numbers_are_names(rows[first], sample, source, form)
        header = first if are_names else None
        notes = [] if header is None else [f"read line {first + 1} as the columns' names."]
    names = None if header is None else rows[header]
    if names is not None and len(names) == width - 1 and sample[-1][0]:
        names = ["", *names]  # R leaves the index column without a name.
    skipped = first if header is None else header + 1
    data = [row for i, row in rows.items() if i >= skipped and len(row) == width]
    marks = _decimals(list(zip(*data, strict=True)), names, separator, source, form)
    titles = [i + 1 for i in rows if i < skipped and i != header and lines[i][:4] != "sep="]
    if titles:
        notes.append(f"read line {', '.join(map(str, titles))} as a title, not as data.")
    marks = [form.decimal or mark for mark in marks]
    return Dialect(separator, skipped, names, max(width, len(names or ())), marks, notes)


def _is_numbering(row: list[str], sample: list[tuple[str, ...]]) -> bool:
    """Whether its numbers are 0, 1, 2 and so on, as pandas names columns, and its words are new."""
    numbers = [cell for cell in row if cells.is_number(cell)]
    pairs = zip(row, sample, strict=False)
    words_are_new = all(cell in numbers or not cell or cell not in column for cell, column in pairs)
    return bool(numbers) and numbers == [str(i) for i in range(len(numbers))] and words_are_new


def _numbers_are_names(
    row: list[str], sample: list[tuple[str, ...]], source: str, form: Format
) -> bool:
    pairs = [(cell, column) for cell, column in zip(row, sample, strict=False) if any(column)]
    is_unlike = any(
        2 * sum(c.lstrip("-").isdecimal() for c in column) < len(column) for _, column in pairs
    )
    has_words = not all(cell.isdecimal() for cell, _ in pairs)
    is_indexed = not row[0] and all(map(str.isdecimal, sample[0])) and len(set(sample[0])) > 2
    if is_indexed or (len(pairs) > 2 and (is_unlike or has_words)):
        return True
    if all(cell for cell, _ in pairs) and (is_unlike or has_words or len(pairs) > 2):
        raise AuditError(
            f"{source}: its first row, {', '.join(row)[:40]}, could be data or the numbers that "
            f"pandas gives as a header. {form.ask_header}"
        )
    return False


def _split(line: str, separator: str) -> list[str]:
    if separator == " ":
        line = re.sub(r"\s+", " ", line.strip())
    try:
        row = next(csv.reader([line], delimiter=separator, skipinitialspace=separator != " "), [])
    except csv.Error:
        row = [line]
    return [cell.strip() for cell in row]


def _separator(lines: list[str], one_column: bool) -> str:
    """`csv.Sniffer` will not do: it splits at decimal commas, and at spaces in a column of text."""
    filled = [line for line in lines if line.strip()]
    body = filled[len(filled) // 2 :][:100]
    found: list[str] = []
    for separator in _SEPARATORS:
        widths = Counter(len(_split(line, separator)) for line in body).most_common(1)
        if not widths or widths[0][0] == 1 or widths[0][1] < 0.6 * len(body):
            continue
        if separator == "," and _are_spaced_decimals(filled, body):
            continue
        if separator == "," and one_column and _are_decimal_commas(filled, body):
            break
        if any(map(cells.is_number, _split(body[0], separator))) and (
            not found or separator in ",;"
        ):
            return separator
        found.append(separator)  # It may only be a mark inside a column of text.
    return next(iter(found), "\t")


def _are_spaced_decimals(filled: list[str], body: list[str]) -> bool:
    """Lines like `0,53 1`, in which every comma is inside a number, under no header like `a,b`."""
    for line in filled[:_TITLE_ROWS]:
        if re.search(r',"?[^\W\d]', line) and line.count(",") == body[0].count(","):
            return False
    rows = [_split(line, " ") for line in body]
    commas = [cell for row in rows for cell in row if "," in cell]
    inside = all(re.fullmatch(r"[+-]?\d+,\d+(e[+-]?\d+)?", cell, re.IGNORECASE) for cell in commas)
    return inside and len({len(row) for row in rows}) == 1 and len(rows[0]) > 1


def _are_decimal_commas(filled: list[str], body: list[str]) -> bool:
    """Lines like `0,53`, under no header with a comma, whose first parts do not count the rows."""
    if not all(cells.is_number(line) and "." not in line for line in body):
        return False
    header = [line for line in filled[:_TITLE_ROWS] if not cells.is_number(line)][-1:]
    firsts = [cells.number(line.partition(",")[0], ".") for line in body]
    counting = len(body) > 2 and firsts == [firsts[0] + i for i in range(len(body))]
    return not counting and not any("," in line for line in header)


def _numeric(sample: list[tuple[str, ...]]) -> list[bool]:
    return [2 * sum(map(cells.is_number, column[:50])) > len(column[:50]) for column in sample]


def _header(rows: dict[int, list[str]], sample: list[tuple[str, ...]]) -> int | None:
    """The last early row that has a name over each column, above all but a stray row of data."""
    numeric, found, data_rows = _numeric(sample), None, 0
    for index, row in list(rows.items())[:_TITLE_ROWS]:
        if len(row) == len(sample) - 1 and len(row) > 1 and sample[-1][0]:
            row = ["", *row]
        row = row + [""] * (len(sample) - len(row))
        over_numbers = [cell for cell, n in zip(row, numeric, strict=False) if n]
        are_names = all(
            _could_name(cell, column, position, found is None)
            for position, (cell, column) in enumerate(zip(row, sample, strict=False))
        )
        if not over_numbers:
            return index if are_names else None
        if all(map(cells.is_number, over_numbers)):
            if (data_rows := data_rows + 1) > 1 or found is not None:
                break
        elif are_names or (found is None and _names_a_class(row, over_numbers)):
            found = index
    return found


def _names_a_class(row: list[str], over_numbers: list[str]) -> bool:
    """Whether it is a header such as `a,b,spam`, though its last column also holds that word."""
    words = [
        cell
        for cell in over_numbers
        if cell[:1].isalpha() and cells.tidy(cell) not in cells.MISSING
    ]
    return all(row) and len(words) == len(over_numbers) and (len(words) > 1 or words == ["score"])


def _could_name(cell: str, column: tuple[str, ...], position: int, first: bool) -> bool:
    if not cell:
        return position == 0 or not any(column)
    word = cells.tidy(cell)
    # A word that the column holds is data, but for a header said again, and "member" as both.
    usual = sum(cells.tidy(value) == word for value in column) > len(column) / 20
    # So is an amount or a date, above others that are written like it.
    shape = cells.shape(word)
    is_alike = "0" in shape and not word[0].isalpha() and shape in map(cells.shape, column)
    return not (
        cells.is_number(cell)
        or is_alike
        or word in cells.MISSING
        or (usual and not (first and word == "member"))
    )


def _first_data_line(rows: dict[int, list[str]], sample: list[tuple[str, ...]]) -> int:
    """Without a header, only a lone piece of text counts as a title."""
    for index, row in rows.items():
        if len(sample) == 1 or sum(map(bool, row)) > 1 or any(map(cells.is_number, row)):
            return index
    return next(iter(rows))


def _decimals(
    columns: list[tuple[str, ...]],
    names: list[str] | None,
    separator: str,
    source: str,
    form: Format,
) -> list[str]:
    proven = [cells.decimal_mark(column[:300]) for column in columns]
    agreed = {mark for mark in proven if mark}
    usual = agreed.pop() if len(agreed) == 1 else None
    for i, (column, mark) in enumerate(zip(columns, proven, strict=True)):
        doubtful = [c for c in column if "," in c and not math.isnan(cells.number(c, ","))]
        if doubtful and not (form.decimal or mark or usual) and separator != ";":
            name = clipped(repr(names[i])) if names and i < len(names) else i + 1
            raise AuditError(
                f"{source}: in the column {name}, {doubtful[0]!r} could have a decimal comma or a "
                f"thousands separator. {form.ask_decimal}"
            )
    fallback = (
        "," if separator == ";" and not any("." in c for col in columns for c in col) else "."
    )
    return [mark or usual or fallback for mark in proven]
