"""Where a check learns of the data that a script marks as private, and of those it plants."""

from collections.abc import Callable
from typing import Any

marker: Callable[[tuple[Any, ...], Any], tuple[Any, ...]] | None = None
"""Inside a check, what gives each run its version of the data."""
planted = 0
"""The identical records of the last gauge that this process planted."""
