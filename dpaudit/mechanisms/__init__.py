"""Training algorithms. Each declares its privacy event from the settings that it trains with.

These modules import torch only inside the functions that train, so that accounting starts fast.
"""

from dpaudit.mechanisms.base import Mechanism
from dpaudit.mechanisms.dp_sgd import DpSgd
from dpaudit.mechanisms.dpzero import DpZero
from dpaudit.mechanisms.federated import Clip21, NormEc
from dpaudit.mechanisms.noisy_zogd import NoisyZogd
from dpaudit.mechanisms.pazo import Pazo

MECHANISMS: dict[str, type[Mechanism]] = {
    "dp-sgd": DpSgd,
    "noisy-zogd": NoisyZogd,
    "dpzero": DpZero,
    "pazo": Pazo,
    "normec": NormEc,
    "clip21": Clip21,
}
