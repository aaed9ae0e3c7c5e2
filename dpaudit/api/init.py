"""`init`: a recipe to start from."""

from dpaudit.recipes import template


def init(name: str = "default") -> str:
    """A commented recipe to start from, for the mechanism or the adversary called `name`.

    Example:
        >>> 'name = "dpzero"' in dpaudit.init("dpzero")
        True
    """
    return template.starter(name)
