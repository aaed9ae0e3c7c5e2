"""The membership game: run the code on neighbouring data sets, until a test decides the claim."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from dpaudit.execution.executor import Executor
from dpaudit.execution.resume import Runner
from dpaudit.results.schema import Route
from dpaudit.verdicts.claim import Claim, ClaimSettings
from dpaudit.verdicts.evidence import Evidence
from dpaudit.verdicts.tests import AttackTest, Test

T = TypeVar("T")
FEWEST_RUNS = 32
TIMEOUT = 120.0
"""The seconds that one call of the code may take, by default."""


@dataclass(frozen=True)
class Target:
    """The user's code, ready to play against."""

    name: str
    files: Sequence[Any]
    """What was audited: its function, or the names of its files."""
    settings: dict[str, Any]
    """Its options, as they may be stored."""
    fingerprint: str
    executor: Executor
    play: Callable[[Runner], Evidence]
    libraries: tuple[str, ...] = ()
    route: Route = field(kw_only=True)


def interim_analyses(most: int, fewest: int = FEWEST_RUNS) -> list[tuple[int, float]]:
    """The runs and the weight of each analysis of a group-sequential test. The weights total 1."""
    earlier = [most >> shift for shift in range(6, 0, -1) if most >> shift >= fewest]
    return [*((runs, 0.5 / len(earlier)) for runs in earlier), (most, 0.5 if earlier else 1.0)]


@dataclass(frozen=True)
class Game:
    runner: Runner
    claimed: ClaimSettings

    @property
    def claim(self) -> Claim:
        assert self.claimed.claim is not None
        return self.claimed.claim

    def passes(self, test: Test) -> bool:
        return self.claimed.claim is None or test.p_value(self.claim) > self.claimed.false_alarm

    def until_decided(
        self,
        analyses: Sequence[tuple[int, float]],
        analyse: Callable[[int, float], list[AttackTest]],
        is_settled: Callable[[AttackTest], bool],
    ) -> list[AttackTest]:
        """The tests of the first analysis at which one rejects, or all are settled, or the last.

        `analyse(runs, weight)` adds runs up to that number, and tests them all.
        """
        for runs, weight in analyses:
            tests = analyse(runs, weight)
            if not all(map(self.passes, tests)) or all(map(is_settled, tests)):
                break
        return tests


def twins(executor: Executor, run: Callable[[list[T]], list[Any]], calls: list[T]) -> list[Any]:
    """The results of two calls, each the first of its process.

    A seed that is set on import repeats only between processes.
    """
    if executor.side_by_side:
        return run(calls)
    first = run(calls[:1])
    executor.restart()
    return first + run(calls[1:])
