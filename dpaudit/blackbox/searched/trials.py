"""What a pilot found out about its pair."""

from dataclasses import dataclass

from dpaudit.blackbox.searched.calls import Pilot
from dpaudit.blackbox.searched.neighbours import Pair
from dpaudit.execution.resume import Arrays


@dataclass(frozen=True)
class Trial:
    call: Pilot
    found: Arrays

    @property
    def pair(self) -> Pair:
        return self.call.pair

    @property
    def couples(self) -> int:
        return int(self.found["couples"])

    @property
    def merit(self) -> float:
        return float(self.found["merit"])

    @property
    def is_on_first(self) -> bool:
        """Whether its event was likelier on the first data set."""
        first, second = self.found["hits"]
        return bool(first >= second)

    @property
    def is_perfect(self) -> bool:
        return sorted(self.found["hits"].tolist()) == [0, self.couples]

    @property
    def each(self) -> float:
        """An estimate of the seconds for each run of a larger pilot, learning included."""
        whole = float(self.found["seconds"]) / (2 * self.couples)
        return whole if self.couples > 500 else min(whole, 1.5 * float(self.found["each"]) + 5e-6)

    @property
    def each_counted(self) -> float:
        return float(self.found["each_counted"])
