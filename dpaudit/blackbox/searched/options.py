"""The arguments of the check of a function of data, beside the data and the claim."""

from typing import Any, Self

from pydantic import Field

from dpaudit.core.events import Adjacency
from dpaudit.core.settings import Settings, flatten, parse

SECONDS = 45.0
"""With the start and the report, a check then takes about a minute at most."""


class SearchOptions(Settings):
    adjacency: Adjacency | None = None
    min_records: int | None = Field(None, ge=0, le=10**6)
    bounds: list[str] = []
    seconds: float | None = Field(None, gt=0)
    runs: int | None = Field(None, ge=200, le=10**8)
    show_data: bool = False
    seed: int = Field(0, ge=0)
    timeout: float | None = Field(None, gt=0)

    @classmethod
    def of(cls, **values: Any) -> Self:
        return parse(cls, dict(flatten(values)))

    @property
    def budget_flag(self) -> str:
        return "--runs" if self.runs else "--seconds"

    @property
    def seconds_or_default(self) -> float:
        return self.seconds or SECONDS
