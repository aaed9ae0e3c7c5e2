"""Loading of the user's own code, named as `file.py:name`."""

import contextlib
import hashlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from dpaudit.core.errors import AuditError, UserCodeError, suggestion

_PREFIX = "dpaudit_user_"


def is_plugin(name: str) -> bool:
    """Whether `name` has the form `file.py:name`."""
    return ".py:" in name


def shown(file: str) -> str:
    """The name of a file that Python found, from the working folder if it is in there."""
    path = Path(file).resolve()
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else file


@contextlib.contextmanager
def user_code(what: str) -> Iterator[None]:
    """Report any failure inside as the fault of `what`, with its traceback."""
    try:
        yield
    except AuditError:
        raise
    except (Exception, SystemExit) as error:
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if not frame.filename.startswith((str(Path(__file__).parents[1]), "<frozen"))
        ]
        lines = traceback.format_list(frames) + traceback.format_exception_only(error)
        raise UserCodeError(f"{what} failed:\n{''.join(lines).rstrip()}") from error


def load(reference: str, key: str, afresh: bool = False) -> Any:
    """The object that `reference` names. `key` is the setting to blame in an error.

    A file is run once, unless it is to be loaded `afresh`.
    """
    file, _, name = reference.rpartition(":")
    path = Path(file).resolve()
    if not path.is_file():
        raise AuditError(f"{key}: there is no file {file!r}.")
    with user_code(f"{key}: importing {file}"):
        module = _import(path, afresh)
    if not hasattr(module, name):
        names = [n for n, value in vars(module).items() if callable(value) and n[0] != "_"]
        raise AuditError(f"{key}: {file} defines no {name!r}. {suggestion(name, names)}")
    return getattr(module, name)


def reference_to(value: Any) -> str | None:
    """The `file.py:name` of a function or class at the top of a file that `load` imported."""
    if isinstance(value, type | FunctionType) and str(value.__module__).startswith(_PREFIX):
        module, name = sys.modules.get(value.__module__), value.__qualname__
        if module and getattr(module, name, None) is value:
            return f"{module.__file__}:{name}"
    return None


def _import(path: Path, afresh: bool) -> ModuleType:
    source = path.read_bytes()
    name = f"{_PREFIX}{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    if name in sys.modules and not afresh:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # So that the file can import its neighbours.
    try:
        exec(SourceFileLoader(name, str(path)).source_to_code(source, str(path)), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    cloudpickle.register_pickle_by_value(module)  # Workers cannot import it by this name.
    return module
