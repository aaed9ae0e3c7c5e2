"""Running our code around another library's function, for the rest of this process."""

import functools
from collections.abc import Callable
from typing import Any


def around(owner: Any, name: str, ours: Callable[..., Any]) -> None:
    """Replace a module's function, or a class's method, by `ours(original, *its arguments)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return ours(original, *args, **kwargs)

    setattr(owner, name, replacement)
