"""`private`: where a script's private data begin. Nothing here imports more than Python's own."""

from typing import Any

from dpaudit.core import marking


def private(*data: Any, unit: Any = None) -> Any:
    """Mark the private data, as early as possible: `x, y = dpaudit.private(x, y)`.

    Outside a check it returns its argument, or the tuple of them. In `dpaudit check SCRIPT.py`,
    some runs get other records here, which brings all that follows into view: preprocessing,
    duplicates and model selection. Whatever is not marked is taken to be public.

    Args:
        data: Arrays, tensors, data frames, lists or data sets, with one row for each record.
        unit: Each row's user, or the name of a column that holds it. The claim is then about users.

    Example:
        >>> x, y = dpaudit.private(np.ones((3, 2)), np.arange(3))
        >>> y
        array([0, 1, 2])
    """
    if marking.marker is not None:
        data = marking.marker(data, unit)
    return data[0] if len(data) == 1 else data
