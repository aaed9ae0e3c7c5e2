"""A table from a file in any format that dpaudit reads."""

from pathlib import Path
from typing import IO, Any

from dpaudit.readers import files, json_tables, text
from dpaudit.readers.columns import Format, Table
from dpaudit.readers.files import MOST_CELLS, require_at_most


def read_table(path: Path, most_rows: int, form: Format) -> Table:
    """Parquet, xlsx, JSON, JSON Lines or delimited text."""
    if (frame := read_parquet(path, most_rows)) is not None:
        return Table.of_frame(path, frame)
    with files.opened(path) as file:
        if files.starts_with(file, b"PK\x03\x04"):
            from dpaudit.readers import workbooks  # Openpyxl is slow to import.

            table = text.read(workbooks.read(file, path, form).encode(), path, form)
        elif (content := files.read_text(file, path, most_rows))[:1000].lstrip()[:1] in ("{", "["):
            table = json_tables.read(content, path)
        else:
            table = text.read(content.encode(), path, form)
    require_at_most(path, len(table.lines), most_rows, "rows")
    return table


def read_parquet(path: Path, most_rows: int) -> Any:
    """The file as a data frame, or None if it is not Parquet."""
    with files.opened(path) as file:
        return _parquet(file, path, most_rows) if files.starts_with(file, b"PAR1") else None


def _parquet(file: IO[bytes], path: Path, most_rows: int) -> Any:
    import pyarrow.parquet

    sizes = (source := pyarrow.parquet.ParquetFile(file)).metadata
    groups = [sizes.row_group(i) for i in range(sizes.num_row_groups)]
    cells = sum(g.column(i).num_values for g in groups for i in range(sizes.num_columns))
    require_at_most(path, sizes.num_rows, most_rows, "rows")
    require_at_most(path, cells, MOST_CELLS // 2, "cells")
    require_at_most(path, sum(g.total_byte_size for g in groups), files.MOST_BYTES, "bytes")
    frame = source.read().to_pandas()
    return frame.reset_index() if any(frame.index.names) else frame
