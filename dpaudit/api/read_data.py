"""`read_data`: a file of records, as `check` passes it to a function."""

from pathlib import Path
from typing import Any

from dpaudit.readers import data_sets
from dpaudit.readers.columns import Format
from dpaudit.results.store import Place


def read_data(
    file: Place,
    *,
    header: bool | None = None,
    decimal: str | None = None,
    sheet: str | int | None = None,
) -> Any:
    """The data that `check(function, data=file)` gives the function.

    A table is a pandas data frame, a file of one array is that array, and a file of several is a
    dict of them.

    Args:
        header, decimal, sheet: For a table that is ambiguous: whether its first row is names, its
            decimal mark, and a workbook's sheet.

    Example:
        >>> np.save("ages.npy", [31, 45, 62])
        >>> dpaudit.read_data("ages.npy")
        array([31, 45, 62])
    """
    return data_sets.read(
        Path(file), Format(decimal, header, None if sheet is None else str(sheet))
    )
