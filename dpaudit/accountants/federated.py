"""Client-level bounds for clients that each send one bounded, noisy message in every round.

Given the server's past broadcasts, a client's memory is a function of its own data, so a round is
one Gaussian mechanism on that client's message. The server sees only the messages' sum, which
carries every client's noise.
"""

import math

from dpaudit.core.errors import Refusal
from dpaudit.core.events import FederatedEvent, GaussianEvent
from dpaudit.core.profiles import GaussianProfile


def local(event: FederatedEvent, delta: float) -> GaussianProfile:
    """The bound for an observer of each client's messages."""
    if event.raw_start:
        raise Refusal("the server's memory starts from gradients with neither a bound nor noise")
    each = GaussianEvent(event.noise_multiplier, event.steps, adjacency=event.adjacency)
    return GaussianProfile(each.unamplified_mu)


def aggregate(event: FederatedEvent, delta: float) -> GaussianProfile:
    """The bound for an observer of the sums or the models, if every client adds its noise."""
    mu = local(event, delta).mu
    if event.noise_in_memory:
        raise Refusal("clients that remember their own noise cancel it in later rounds")
    return GaussianProfile(mu / math.sqrt(event.clients))
