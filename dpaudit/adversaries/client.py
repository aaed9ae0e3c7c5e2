"""The crafted client of distributed training with error feedback."""

from typing import ClassVar

from pydantic import Field

from dpaudit.adversaries.base import Setup
from dpaudit.adversaries.steep import SteepLinear
from dpaudit.core.errors import AuditError
from dpaudit.mechanisms.federated import ErrorFeedback


class CraftedClient(SteepLinear):
    """A client whose linear loss is too steep for its memory to catch up with.

    Every message then has the full length. An ordinary gradient is soon remembered, and its
    messages fall to zero.
    """

    starter: ClassVar = {"mechanism.name": "normec", "task.model": "linear"}

    name: str = "crafted-client"
    slope: float | None = Field(
        None, gt=0, le=1e12, description="in clip norms; by default, out of the memory's reach"
    )

    def default_slope(self, setup: Setup) -> float:
        mechanism = setup.mechanism
        if not isinstance(mechanism, ErrorFeedback):
            raise AuditError(f"adversary.name: {mechanism.name} has no clients.")
        noise = 0.0
        if mechanism.noise_in_memory:  # Remembered noise moves the memory too, in every coordinate.
            noise = mechanism.noise_multiplier * len(setup.start) ** 0.5
        reach = mechanism.memory_rate * (mechanism.steps + 100 * noise * mechanism.steps**0.5)
        return 2 * reach + 1000 * getattr(mechanism, "alpha", 0.0)
