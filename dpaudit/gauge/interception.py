"""Running our code around an object's methods, without changing its class or its state dict.

For a module's call, torch's forward hooks cannot do this. Opacus takes a layer's per-record
gradients from what reaches its backward hook, which lies outside every forward hook.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

Around = Callable[..., Any]
"""A function of the original callable, and then of that call's own arguments."""


class _Interceptor:
    """A method's replacement on one module. It is copied and pickled with that module."""

    def __init__(self, module: Any, name: str, around: Around) -> None:
        self.module, self.name, self.previous = module, name, vars(module).get(name)
        self.around: Around | None = around

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The method that it replaces, which `inspect.signature` follows."""
        return self.previous or getattr(type(self.module), self.name).__get__(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.around is None:
            return self.__wrapped__(*args, **kwargs)
        return self.around(self.__wrapped__, *args, **kwargs)


def around_method(module: Any, name: str, around: Around) -> None:
    interceptor = vars(module)[name] = _Interceptor(module, name, around)
    vars(module).setdefault("_dpaudit_interceptors", []).append(interceptor)


def around_call(module: nn.Module, around: Around, outside_hooks: bool = False) -> None:
    """Intercept the module's forward pass.

    For one of torch's own layers this is always outside its hooks. Any other module with weights
    of its own is run again by Opacus, record by record, which has to include the interception.
    """
    is_layer = type(module).__module__.startswith("torch.nn") and not list(module.children())
    around_method(module, "_call_impl" if outside_hooks or is_layer else "forward", around)


def remove(module: nn.Module) -> None:
    """Undo every interception of `module`. One that other code has since wrapped does nothing."""
    interceptors: list[_Interceptor] = vars(module).pop("_dpaudit_interceptors", [])
    for interceptor in interceptors:
        interceptor.around = None
        if vars(module).get(interceptor.name) is interceptor:
            del vars(module)[interceptor.name]
            if interceptor.previous:
                vars(module)[interceptor.name] = interceptor.previous
