"""What a search may still spend: seconds, or else runs."""

from collections.abc import Sequence
from dataclasses import dataclass

_SECONDS_FOR_A_CALL = 0.004


@dataclass
class Budget:
    """Time is added up from what the calls report, so that a resumed search makes the same plan."""

    total: float
    workers: int
    in_runs: bool
    spent: float = 0.0

    @property
    def left(self) -> float:
        return max(self.total - self.spent, 0.0)

    def spend(self, runs: int, seconds: Sequence[float]) -> None:
        """Pay for calls that were made together."""
        if self.in_runs:
            self.spent += runs
        elif seconds:
            shared = (sum(seconds) + _SECONDS_FOR_A_CALL * len(seconds)) / self.workers
            self.spent += max(shared, *seconds)

    def couples(self, amount: float, each: float, calls: int | None = None) -> int:
        """The couples of runs that `amount` buys, if a run takes `each` seconds.

        They are for each of `calls` calls, or else for as many calls as keep the workers busy.
        """
        if not self.in_runs:
            amount *= min(self.workers, calls or self.workers) / max(each, 1e-7)
        return int(amount / (2 * (calls or 1)))
