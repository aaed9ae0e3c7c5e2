"""A user's mechanism in a recipe, whether a file names it or Python passes it."""

import contextlib
import enum
import inspect
from typing import Any

from dpaudit.core import plugins
from dpaudit.core.errors import AuditError
from dpaudit.core.settings import flatten
from dpaudit.mechanisms.plugin import Plugin
from dpaudit.tasks.settings import FROM_PYTHON


class ClassName(str):
    """A value of `mechanism.name` that carries the class which was passed for it."""

    kind: type[Plugin]


def kind_of(name: str) -> type[Plugin]:
    if isinstance(name, ClassName):
        return name.kind
    if name == FROM_PYTHON:
        raise AuditError("mechanism.name: it came from Python. Pass `mechanism=` again.")
    return _checked(plugins.load(name, "mechanism.name"), name)


def settings_of(mechanism: Any) -> dict[str, Any]:
    """The dotted settings for `run(mechanism=...)`: a name, a class or an instance."""
    if mechanism is None or isinstance(mechanism, str):
        return dict(flatten({"mechanism.name": mechanism}))
    is_class = isinstance(mechanism, type)
    kind = _checked(mechanism if is_class else type(mechanism), repr(mechanism))
    name = ClassName(_reference(kind) or FROM_PYTHON)
    name.kind = kind
    given = {} if is_class else mechanism.model_dump(exclude_unset=True)
    for key, value in given.items():
        is_displaced = any(key == pair[1] and pair[0] in given for pair in kind.exclusive_pairs())
        if value is None and kind.model_fields[key].default is not None and not is_displaced:
            raise AuditError(
                f"mechanism.{key}: a recipe cannot hold None. Make None this setting's default."
            )
    return dict(flatten({"mechanism": given | {"name": name}}))


def require_plain(mechanism: Plugin) -> None:
    """Refuse settings that a stored recipe could not hold."""

    def is_plain(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return all(map(is_plain, value))
        return isinstance(value, str | int | float) and not isinstance(value, enum.Enum)

    for key, value in mechanism.stated().items():
        if not is_plain(value):
            raise AuditError(
                f"mechanism.{key}: a setting of {mechanism.label} must be a number, a text or a "
                f"list of those, not {type(value).__name__}. Make it a method or a ClassVar."
            )


def _checked(kind: Any, name: str) -> type[Plugin]:
    if not (isinstance(kind, type) and issubclass(kind, Plugin)):
        raise AuditError(f"mechanism.name: {name} is no subclass of dpaudit.extend.Mechanism.")
    if kind.train is not Plugin.train:
        raise AuditError(
            f"mechanism.name: {name} overrides `train`, which would show it each model's "
            "membership. Write `update(self, step)` in its place."
        )
    return kind


def _reference(kind: type) -> str | None:
    """`file.py:Class`, if importing that file would define the class and start no program."""
    if (
        kind.__module__ != "__main__"
        and "." not in kind.__module__
        and kind.__qualname__ == kind.__name__
    ):
        with contextlib.suppress(TypeError, OSError):
            if (path := inspect.getfile(kind)).endswith(".py"):
                return f"{plugins.shown(path)}:{kind.__name__}"
    return None
