"""Accountants for bins that are drawn again in each epoch. The epochs then simply compose."""

import math

import numpy as np

from dpaudit.accountants.allocation import Directions, orders, require_noise
from dpaudit.accountants.allocation.random_allocation import Allocation
from dpaudit.accountants.renyi import RenyiProfile
from dpaudit.core.events import RedrawnEvent
from dpaudit.core.profiles import GaussianProfile


def _own(event: RedrawnEvent) -> float:
    require_noise(event)
    return event.noise_multiplier**-2


def unamplified(event: RedrawnEvent, delta: float) -> GaussianProfile:
    """The profile if the record's bins were public."""
    noise = event.noise_multiplier
    return GaussianProfile(math.sqrt(event.epochs) / noise if noise else math.inf)


def allocation_pld(event: RedrawnEvent, delta: float) -> Directions:
    allocation = Allocation(event.batches_per_epoch, _own(event), epochs=event.epochs)
    remove, add = allocation.profiles(delta)
    return Directions([remove], [add])


def renyi(event: RedrawnEvent, delta: float) -> Directions:
    """The bound from the sum of the epochs' Renyi divergences, in each direction."""
    gram = _own(event) * np.eye(event.batches_per_epoch)
    remove, add = (
        RenyiProfile(one.orders, event.epochs * one.divergences)
        for one in (orders.remove_profile(gram, delta)[0], orders.add_profile(gram))
    )
    return Directions([remove], [add])
