"""Running our code around another library's function, for the rest of this process."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


def around(owner: Any, name: str, ours: Callable[..., Any]) -> None:
    """Replace a module's function, or a class's method, by `ours(original, *its arguments)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return ours(original, *args, **kwargs)

    setattr(owner, name, replacement)


@dataclass(eq=False)
class Outermost:
    """`ours(original, *arguments)`, only once where it stands on both sides of a wrapper."""

    ours: Callable[..., Any]
    is_running: bool = False

    def __call__(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.is_running:
            return original(*args, **kwargs)
        self.is_running = True
        try:
            return self.ours(original, *args, **kwargs)
        finally:
            self.is_running = False
