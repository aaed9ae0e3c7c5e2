"""Any accountant as one function of an event and a delta. This runs inside the sandbox."""

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

import psutil

from dpaudit import accountants
from dpaudit.core import plugins
from dpaudit.core.errors import AuditError, suggestion
from dpaudit.core.events import Event, GaussianEvent

_MOST_BYTES = 4 << 30


def _opacus(
    kind: str, noise_multiplier: float, sample_rate: float, steps: int, delta: float
) -> float:
    from opacus.accountants import create_accountant

    accountant = create_accountant(kind)
    accountant.history = [(noise_multiplier, sample_rate, steps)]
    return accountant.get_epsilon(delta)


def _dp_accounting(
    kind: str, noise_multiplier: float, sample_rate: float, steps: int, delta: float
) -> float:
    import dp_accounting as library

    accountant = library.pld.PLDAccountant() if kind == "pld" else library.rdp.RdpAccountant()
    step = library.PoissonSampledDpEvent(sample_rate, library.GaussianDpEvent(noise_multiplier))
    return accountant.compose(step, steps).get_epsilon(delta)


def _ours(event: Event, delta: float) -> float:
    return accountants.account(event, delta).epsilon


BUILT_IN: dict[str, Callable[..., float]] = {
    **{f"opacus:{kind}": functools.partial(_opacus, kind) for kind in ("prv", "rdp", "gdp")},
    **{f"dp-accounting:{kind}": functools.partial(_dp_accounting, kind) for kind in ("pld", "rdp")},
    "dpaudit": _ours,
}


def server(target: str | Callable[..., float], only_poisson: bool) -> Callable[[Any], float]:
    """Load the accountant as a function of (event, delta).

    `only_poisson` says that every event to come is one that four numbers can describe.
    """
    function = target
    if isinstance(function, str) and plugins.is_plugin(function):
        function = plugins.load(function, "accountant")
    elif isinstance(function, str):
        if function not in BUILT_IN:
            hint = suggestion(function, BUILT_IN)
            raise AuditError(
                f"accountant: {function!r} is no built-in name or FILE.py:FUNCTION. {hint}"
            )
        if function.startswith("opacus"):
            with plugins.user_code("accountant: importing Opacus"):
                import opacus  # noqa: F401
        function = BUILT_IN[function]
    takes = [count for count in (2, 4) if _accepts(function, count)]
    if not takes or (takes == [4] and not only_poisson):
        raise AuditError(
            "accountant: it must be epsilon(event, delta), or, for Poisson sampling under "
            "add/remove adjacency, epsilon(noise_multiplier, sample_rate, steps, delta)."
        )
    if sys.platform == "linux":  # So that a runaway allocation raises, and spares the machine.
        import resource

        with contextlib.suppress(ValueError, OSError):
            limit = psutil.Process().memory_info().vms + _MOST_BYTES
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    warnings.simplefilter("ignore")
    return functools.partial(_ask, function, takes[0])


def _accepts(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


def _ask(function: Callable[..., float], count: int, case: tuple[Event, float]) -> float:
    event, delta = case
    with plugins.user_code("The accountant"):
        if count == 4 and isinstance(sums := event.releases, GaussianEvent):
            return float(function(sums.noise_multiplier, sums.sample_rate, sums.steps, delta))
        return float(function(event, delta))
