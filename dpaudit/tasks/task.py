"""A recipe's [task] section, and the data and model that it stands for."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field

from dpaudit.core import randomness
from dpaudit.core.errors import AuditError, suggestion
from dpaudit.core.settings import Settings
from dpaudit.tasks import data
from dpaudit.tasks.data import Examples

if TYPE_CHECKING:
    from dpaudit.tasks.problem import Problem

FROM_PYTHON = "<python>"
"""Stands in a stored recipe for an object that was passed to `dpaudit.run`."""


class TaskSettings(Settings):
    data: str = Field("digits", description="digits | randhie | fashion-mnist | a file's path")
    model: str = Field("mlp", description="linear | mlp | cnn | file.py:factory")
    hidden: list[Annotated[int, Field(ge=1, le=10**9)]] = Field(
        [32], max_length=1000, description="the widths of the hidden layers"
    )
    records: int | None = Field(None, ge=1, description="train on only this many records")
    test_share: float | None = Field(
        None, ge=0, lt=1, description="held out for accuracy: 0.2 of built-in data, 0 of your own"
    )
    standardize: bool | None = Field(
        None, description="scale each feature to mean 0 and variance 1: by default, for tables"
    )
    label: str | None = Field(None, description="the label's column in a table")
    decimal: Literal[".", ","] | None = Field(None, description="a table's decimal mark")
    folder: str | None = Field(None, description="where the Fashion-MNIST files are")


@dataclass(frozen=True)
class Supplied:
    """Objects passed from Python, which take the place of the recipe's names."""

    model: Any = None
    data: Any = None
    loss: Any = None
    adversary: Any = None


@dataclass(frozen=True)
class Task:
    """Loads on demand, so that accounting needs neither torch nor more data than it must."""

    settings: TaskSettings
    seed: int
    supplied: Supplied

    @property
    def records(self) -> int:
        return len(self.split[0])

    @property
    def dimension(self) -> int:
        return len(self.problem.start)

    @cached_property
    def problem(self) -> Problem:
        from dpaudit.tasks import problem

        return problem.build(self)

    @cached_property
    def split(self) -> tuple[Examples, Examples]:
        """The records to train on, and those held out."""
        everything, settings = self._load(), self.settings
        share = settings.test_share
        if share is None:
            share = 0.2 if settings.data in data.BUILT_IN else 0.0
        rng = randomness.generator(randomness.audit_seed(self.seed, randomness.Stream.SPLIT))
        held_out, rest = np.split(rng.permutation(len(everything)), [int(share * len(everything))])
        if (settings.records or 0) > len(rest):
            raise AuditError(
                f"task.records: only {len(rest)} records are left to train on, after "
                f"task.test_share holds out {len(held_out)}."
            )
        return everything[np.sort(rest[: settings.records])], everything[held_out]

    def _load(self) -> Examples:
        settings, table = self.settings, False
        if self.supplied.data is not None:
            examples = data.from_object(self.supplied.data)
        elif settings.data in data.BUILT_IN:
            examples = data.BUILT_IN[settings.data](settings.folder)
        elif settings.data == FROM_PYTHON:
            raise AuditError("task.data: this audit's data came from Python. Pass `data=` again.")
        elif Path(settings.data).is_file():
            from dpaudit.readers.examples import read_examples

            path = Path(settings.data)
            inputs, targets, notes = read_examples(path, settings.label, settings.decimal)
            examples = dataclasses.replace(data.checked(inputs, targets), notes=notes)
            table = path.suffix.lower() not in (".npy", ".npz")
        else:
            hint = suggestion(settings.data, data.BUILT_IN)
            raise AuditError(f"task.data: {settings.data!r} is no built-in name or file. {hint}")
        if table if settings.standardize is None else settings.standardize:
            scaled = data.standardised(examples.inputs).astype(np.float32)
            return dataclasses.replace(examples, inputs=scaled)
        return examples
