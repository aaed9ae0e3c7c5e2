"""Privacy accountants: each bounds a privacy event's profile from above, or refuses.

An accountant is a function `(event, delta) -> Profile`. `delta` says where the profile should be
tightest; it must be valid everywhere.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from scipy import optimize

from dpaudit.accountants import (
    allocation,
    certified,
    federated,
    gaussian,
    hidden_state,
    pld,
    renyi,
    units,
    zeroth_order,
)
from dpaudit.accountants.allocation import monte_carlo, redrawn
from dpaudit.core.curves import Roc, TradeoffCurve
from dpaudit.core.errors import AuditError, Refusal
from dpaudit.core.events import (
    AllocationEvent,
    DpSgdEvent,
    Event,
    FederatedEvent,
    GaussianEvent,
    MinSepEvent,
    RedrawnEvent,
    UnitEvent,
    UnknownEvent,
    ZerothOrderEvent,
)
from dpaudit.core.profiles import Profile

NEVER_PURE = "delta: Gaussian noise has no finite epsilon at delta 0. Give a positive one."
Accountant = Callable[[Any, float], Profile]

ACCOUNTANTS: dict[type[Event], dict[str, Accountant]] = {
    GaussianEvent: {"gaussian": gaussian.exact, "pld": pld.account, "renyi": renyi.account},
    AllocationEvent: {
        "renyi": allocation.renyi,
        "conditional_composition": allocation.conditional_composition,
        "allocation_pld": allocation.allocation_pld,
        "unamplified": allocation.unamplified,
        "best_per_direction": allocation.best_per_direction,
    },
    MinSepEvent: {"unamplified": certified.unamplified},
    RedrawnEvent: {
        "renyi": redrawn.renyi,
        "allocation_pld": redrawn.allocation_pld,
        "unamplified": redrawn.unamplified,
    },
    UnitEvent: {"mixture": units.mixture, "unamplified": units.unamplified},
    FederatedEvent: {"aggregate": federated.aggregate, "local": federated.local},
    ZerothOrderEvent: {
        "composition": zeroth_order.composition,
        "output_perturbation": zeroth_order.output_perturbation,
        "hidden_state": zeroth_order.hidden_state,
    },
}


@dataclass(frozen=True)
class Accounting:
    """What every accountant says of one event at one delta."""

    profiles: dict[str, Profile]
    epsilons: dict[str, float]
    refusals: dict[str, str]

    @property
    def epsilon(self) -> float:
        """The tightest valid upper bound."""
        return min(self.epsilons.values(), default=math.inf)

    @property
    def warnings(self) -> list[str]:
        return [
            note for profile in self.profiles.values() for note in getattr(profile, "notes", ())
        ]

    @functools.cached_property
    def curve(self) -> TradeoffCurve:
        """The trade-off curve that the accountants impose together."""
        if not self.profiles:
            return TradeoffCurve.from_epsilon(math.inf, 0.0)
        return TradeoffCurve.from_profiles(self.profiles.values(), reach=2 * self.epsilon + 1)

    @functools.cached_property
    def best_attack(self) -> Roc | None:
        """The ROC that the best attack would have if these bounds were exact, if there are any."""
        return Roc.best(self.profiles.values(), 2 * self.epsilon + 1) if self.profiles else None

    @property
    def is_amplified(self) -> bool:
        """Whether the tightest bound counts on sampling, which makes its curve not Gaussian."""
        gaussian_forms = ("gaussian", "unamplified", "hidden_state")
        plain = min(self.epsilons.get(name, math.inf) for name in gaussian_forms)
        sampled = self.epsilons.keys() & {"pld", "renyi", "allocation_pld", certified.NAME}
        return bool(sampled) and self.epsilon < 0.999 * plain


@functools.lru_cache(maxsize=8)
def account(event: Event, delta: float) -> Accounting:
    """Ask every accountant of this kind of event, and of any that it wraps."""
    if delta == 0 and not isinstance(event, UnknownEvent):
        raise AuditError(NEVER_PURE)
    if isinstance(event, DpSgdEvent):
        has_bound = isinstance(event.sums, GaussianEvent)
        own = {"hidden_state": hidden_state.account} if has_bound else {}
        return _asking(own, event, delta, account(event.sums, delta))
    found = _asking(ACCOUNTANTS.get(type(event), {}), event, delta, Accounting({}, {}, {}))
    if not found.profiles and isinstance(event, GaussianEvent):
        # Ignoring the sampling is always valid, and needs no numerical work that could fail.
        return _asking({"unamplified": gaussian.unamplified}, event, delta, found)
    return found


def _asking(
    asked: Mapping[str, Accountant], event: Event, delta: float, known: Accounting
) -> Accounting:
    profiles, epsilons, refusals = dict(known.profiles), dict(known.epsilons), dict(known.refusals)
    for name, accountant in asked.items():
        try:
            profile = accountant(event, delta)
            epsilons[name] = profile.epsilon(delta)
            profiles[name] = profile
        except Refusal as refusal:
            refusals[name] = str(refusal)
    return Accounting(profiles, epsilons, refusals)


def with_certificate(
    found: Accounting, event: certified.Certifiable, delta: float, effort: float
) -> Accounting:
    """`found`, and `certified_monte_carlo` for `event`, which may be a longer run of the same."""
    try:
        profile, name = certified.account(event, delta, effort), certified.NAME
    except Refusal as refusal:
        return replace(found, refusals=found.refusals | {certified.NAME: str(refusal)})
    epsilons = found.epsilons | {name: profile.epsilon(delta)}
    return Accounting(found.profiles | {name: profile}, epsilons, found.refusals)


def calibrate_certified(
    event_at: Callable[[float], Any], epsilon: float, delta: float, effort: float, key: str
) -> float:
    """A noise whose bound, with a certificate, is `epsilon` or a few percent under it."""
    if delta == 0:
        raise AuditError(NEVER_PURE)
    if isinstance(probe := event_at(1.0), MinSepEvent):
        rounds, rate = math.ceil(probe.steps / probe.min_sep), probe.sample_rate * probe.min_sep
        start = least_noise(min(rate, 1), rounds, epsilon, delta, quick=True)
    else:
        plain = gaussian.noise_for(allocation.unamplified(probe, delta).mu, epsilon, delta)
        estimate = lambda noise: monte_carlo.estimate(event_at(noise), delta)[0]  # noqa: E731
        start = certified.least_noise(estimate, 0.96 * epsilon, plain) or plain

    def epsilon_at(noise: float) -> float:
        found = with_certificate(account(event := event_at(noise), delta), event, delta, effort)
        if why := found.refusals.get(certified.NAME):
            raise AuditError(f"{key}: {certified.NAME} cannot find the noise, as {why}.")
        return found.epsilon

    noise = certified.least_noise(epsilon_at, epsilon, start)
    return noise or calibrate(event_at, epsilon, delta, key)


def calibrate(event_at: Callable[[float], Event], epsilon: float, delta: float, key: str) -> float:
    """The least noise, to 1 part in 10,000, at which `event_at(noise)` is (epsilon, delta)-DP.

    `key` is the setting to blame if there is none.
    """
    if delta == 0:
        raise AuditError(NEVER_PURE)
    sums = (probe := event_at(1.0)).releases
    if isinstance(sums, GaussianEvent) and sums.sample_rate == 1 and sums.steps:
        mu = sums.unamplified_mu
        if isinstance(probe, DpSgdEvent):
            with contextlib.suppress(Refusal):
                mu = min(mu, hidden_state.account(probe, delta).mu)
        return gaussian.noise_for(mu, epsilon, delta)
    noise = least(lambda noise: account(event_at(noise), delta).epsilon, epsilon, key)
    return _vouched(event_at, noise, epsilon, delta, key)


def _vouched(
    event_at: Callable[[float], Event], noise: float, epsilon: float, delta: float, key: str
) -> float:
    """`noise`, unless it marks where the accountants give out, and not what the target needs."""
    event = event_at(noise)
    found, refusals, sums = account(event, delta), {}, event.releases
    if isinstance(sums, GaussianEvent) and sums.sample_rate < 1 and "pld" in found.refusals:
        # Renyi DP stands in well, until its largest order sets a floor under epsilon.
        stand_in = found.profiles.get("renyi")
        is_sound = isinstance(stand_in, renyi.RenyiProfile) and not stand_in.is_at_floor(delta)
        if not is_sound and not found.epsilons.get("hidden_state", math.inf) <= epsilon:
            refusals = {"pld": found.refusals["pld"]}
    elif found.epsilon < 0.95 * epsilon:  # The bound jumps here.
        before = account(event_at(noise / 1.01), delta).refusals
        refusals = {name: why for name, why in before.items() if name not in found.refusals}
    if refusals:
        name, why = next(iter(refusals.items()))
        raise AuditError(
            f"{key}: no accountant can find the noise for an epsilon of {epsilon:g} at delta "
            f"{delta:g}. The accountant {name!r} refuses ({why}), and the others would ask for far "
            "more noise than is needed. Choose a larger delta or epsilon, or give the noise."
        )
    return noise


def least(
    epsilon_at: Callable[[float], float],
    epsilon: float,
    key: str,
    start: float = 1.0,
    factor: float = 4.0,
) -> float:
    """The least noise that reaches `epsilon`, bracketed by steps of `factor` from `start`."""
    known: dict[float, float] = {}

    def spent(noise: float) -> float:
        if noise not in known:
            known[noise] = epsilon_at(noise)
        return known[noise]

    high = start
    while spent(high) > epsilon:
        if (high := high * factor) > 1e12:
            raise AuditError(f"{key}: no amount of noise reaches {epsilon:g}.")
    low = high / factor
    while spent(low) <= epsilon:
        low, high = low / factor, low
        if low < 1e-12:
            raise AuditError(f"{key}: the bound stays under {epsilon:g} however small the noise.")
    # Brent's method needs few of the costly evaluations; the answer is the least one that held.
    optimize.brentq(lambda noise: min(spent(noise) / epsilon, 10) - 1, low, high, rtol=5e-5)
    return min(noise for noise, value in known.items() if value <= epsilon)


def quick_epsilon(event: GaussianEvent, delta: float) -> float:
    """An upper bound on epsilon that is a little looser than `account`'s, and much quicker."""
    if event.sample_rate < 1:
        with contextlib.suppress(Refusal):
            return pld.account(event, delta, coarse=True).epsilon(delta)
    return account(event, delta).epsilon


def least_noise(
    sample_rate: float, steps: int, epsilon: float, delta: float, quick: bool = False
) -> float:
    """The least noise multiplier at which Poisson DP-SGD is (epsilon, delta)-DP.

    It is found on a coarse grid first. Unless it may be `quick`, the fine one then corrects that.
    """
    at = functools.partial(GaussianEvent, steps=steps, sample_rate=sample_rate)
    if sample_rate == 1:
        return calibrate(at, epsilon, delta, "epsilon")
    noise = least(lambda noise: quick_epsilon(at(noise), delta), epsilon, "epsilon")
    if quick:
        return noise
    noise = least(lambda noise: account(at(noise), delta).epsilon, epsilon, "epsilon", noise, 1.005)
    return _vouched(at, noise, epsilon, delta, "epsilon")
