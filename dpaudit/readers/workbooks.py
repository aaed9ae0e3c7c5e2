"""One sheet of an xlsx workbook, as text with tabs."""

import csv
import io
import re
import zipfile
from pathlib import Path
from typing import IO, Any

import openpyxl

from dpaudit.core.errors import AuditError, listed, suggestion
from dpaudit.readers.columns import Format
from dpaudit.readers.files import MOST_BYTES, require_at_most

_NUMBER_CELL = re.compile(r"(^|\t)-?\d[\d.,e+-]*(\t|$)", re.MULTILINE)
_MOST_LINES_OF_NOTES = 10


def read(file: IO[bytes], path: Path, form: Format) -> str:
    """The sheet that `form` names, or else the only one that could hold data."""
    size = sum(part.file_size for part in zipfile.ZipFile(file).infolist())
    require_at_most(path, size, MOST_BYTES // 8, "bytes when unpacked")
    try:
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        if form.sheet is not None:
            sheets = [sheets[_place([sheet.title for sheet in sheets], form.sheet, path, form)]]
        texts = {sheet.title: text for sheet in sheets if (text := _text(sheet, path)).strip()}
    except (KeyError, SyntaxError, TypeError) as error:
        raise ValueError(error) from None
    if not texts:
        raise AuditError(f"{path}: the {'sheet' if form.sheet else 'workbook'} is empty.")
    found = [title for title, text in texts.items() if _could_be_data(text)] or list(texts)
    if len(found) > 1:
        raise AuditError(
            f"{path}: cannot tell which sheet to read, among {listed(map(repr, found))}. Name it "
            f"with {form.option('sheet')}."
        )
    return texts[found[0]]


def _place(titles: list[str], name: str, path: Path, form: Format) -> int:
    keys = [title.strip().casefold() for title in titles]
    if name in titles:
        return titles.index(name)
    if keys.count(key := name.strip().casefold()) == 1:
        return keys.index(key)
    if name.isdecimal() and 1 <= int(name) <= len(titles):
        return int(name) - 1
    raise AuditError(
        f"{form.option('sheet')}: {path} has no sheet {name!r}. {suggestion(name, titles)}"
    )


def _text(sheet: Any, path: Path) -> str:
    require_at_most(path, (sheet.max_row or 0) * (sheet.max_column or 0), 2**25, "cells")
    csv.writer(content := io.StringIO(), "excel-tab", lineterminator="\n").writerows(sheet.values)
    return content.getvalue()


def _could_be_data(text: str) -> bool:
    is_long_table = "\t" in text and text.strip().count("\n") >= _MOST_LINES_OF_NOTES
    return is_long_table or bool(_NUMBER_CELL.search(text))
