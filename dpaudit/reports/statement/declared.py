"""What the user says of a model, and no audit can see. It comes from a small TOML file."""

import datetime
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from dpaudit.core.settings import Settings, flatten, parse
from dpaudit.recipes import loading
from dpaudit.results.store import Place


class Declared(Settings):
    name: str | None = None
    description: str | None = None
    intended_use: str | None = None
    curator: str | None = None
    authors: list[str] = []
    publication_date: datetime.date | None = None
    region: str | None = None
    sector: Literal["Technology", "Healthcare", "Education", "Government"] | None = None
    privacy_unit: str | None = None
    data: str | None = None
    records: int | None = Field(None, ge=1)
    commit: str | None = None
    tuning: str | None = None
    post_processing: str | None = None
    justification: str | None = None
    not_protected: list[str] = []

    @classmethod
    def of(cls, source: Place | Mapping[str, Any] | None) -> "Declared":
        is_file = not (source is None or isinstance(source, Mapping))
        return parse(cls, loading.read(Path(source)) if is_file else dict(flatten(source or {})))  # type: ignore[arg-type]
