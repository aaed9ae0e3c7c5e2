"""Training algorithms. Each declares its privacy event from the settings that it trains with.

These modules import torch only inside the functions that train, so that accounting starts fast.
"""

from dpaudit.mechanisms.base import Mechanism
from dpaudit.mechanisms.dp_sgd import DpSgd

MECHANISMS: dict[str, type[Mechanism]] = {"dp-sgd": DpSgd}
