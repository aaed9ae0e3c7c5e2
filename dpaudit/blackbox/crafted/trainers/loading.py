"""Loading the user's training function."""

import inspect
from collections.abc import Callable
from typing import Any

from dpaudit.blackbox.crafted.trainers import children
from dpaudit.core import plugins
from dpaudit.core.errors import AuditError

OWN_MODEL = (
    "Code that builds its own model is audited with the gauge: call dpaudit.plant(dataset, "
    '"secret.npz", "gauge", model=model, ...) before training, and `dpaudit checkpoint` after it.'
)


def function(target: str | Callable[..., Any], form: str) -> Callable[..., Any]:
    """The function that `target` is or names. `form` shows the two arguments that it must take."""
    found = plugins.load(target, "check") if isinstance(target, str) else target
    try:
        inspect.signature(found).bind(None, None)
    except TypeError:
        raise AuditError(f"check: {target} must be callable as {form}. {OWN_MODEL}") from None

    def call(*arguments: Any) -> Any:
        with children.sending_code():
            return found(*arguments)

    return call
