"""Importing a slow library on a second core, while the first works outside of Python."""

import contextlib
import importlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor


@contextlib.contextmanager
def meanwhile(*modules: str) -> Iterator[None]:
    """Import `modules` during the block. One that fails is left to fail where it is needed."""
    with ThreadPoolExecutor(1) as pool:
        for name in modules:
            pool.submit(importlib.import_module, name)
        yield
