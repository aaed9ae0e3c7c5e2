"""A recipe's [task] section, and the data and model that it stands for."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from dpaudit.core import randomness
from dpaudit.core.errors import AuditError, suggestion
from dpaudit.core.settings import Settings
from dpaudit.core.training import Curvature
from dpaudit.tasks import curvature, data
from dpaudit.tasks.data import Examples

if TYPE_CHECKING:
    from dpaudit.tasks.problem import Problem

QUADRATIC, FLAT = SYNTHETIC = "quadratic", "flat"
FROM_PYTHON = "<python>"
"""Stands in a stored recipe for an object that was passed to `dpaudit.run`."""


class TaskSettings(Settings):
    data: str = Field(
        "digits", description="digits | randhie | fashion-mnist | quadratic | flat | a path"
    )
    model: str = Field("mlp", description="linear | mlp | cnn | file.py:factory")
    hidden: list[Annotated[int, Field(ge=1, le=10**9)]] = Field(
        [32], max_length=1000, description="the widths of the hidden layers"
    )
    records: int | None = Field(
        None, ge=1, le=10**15, description="train on only this many records"
    )
    test_share: float | None = Field(
        None, ge=0, lt=1, description="held out for accuracy: 0.2 of built-in data, 0 of your own"
    )
    public_share: float = Field(0.0, ge=0, lt=1, description="of the rest, set aside as public")
    regularization: float = Field(0.0, ge=0, description="adds this x |w|^2 / 2 to every loss")
    precision: Literal["float32", "float64"] | None = Field(
        None, description="float32 | float64: by default, the model's own"
    )
    standardize: bool | None = Field(
        None, description="scale each feature to mean 0 and variance 1: by default, for tables"
    )
    label: str | None = Field(None, description="the label's column in a table")
    decimal: Literal[".", ","] | None = Field(None, description="a table's decimal mark")
    folder: str | None = Field(None, description="where the Fashion-MNIST files are")
    dimension: int | None = Field(
        None, ge=1, description="quadratic or flat: its parameters, 20 by default"
    )
    strong_convexity: float | None = Field(
        None, ge=0, description="quadratic: the least curvature, 0.5 by default"
    )
    smoothness: float | None = Field(
        None, ge=0, description="quadratic: the largest, by default the same"
    )

    @property
    def curvature_range(self) -> tuple[float, float]:
        least, most = self.strong_convexity, self.smoothness
        if self.data == FLAT:
            return 0.0, 0.0
        if least is None:
            least = 0.5 if most is None else min(0.5, most)
        return least, least if most is None else most

    @model_validator(mode="after")
    def _fits_the_data(self) -> Self:
        if self.data not in SYNTHETIC and self.dimension is not None:
            raise ValueError('dimension: only the tasks "quadratic" and "flat" have this key.')
        for key in ("strong_convexity", "smoothness"):
            if self.data != QUADRATIC and getattr(self, key) is not None:
                raise ValueError(f'{key}: only the task data = "quadratic" has this key.')
        if self.data in SYNTHETIC and self.regularization:
            raise ValueError("regularization: set the quadratic's strong_convexity instead.")
        if self.curvature_range[0] > self.curvature_range[1]:
            raise ValueError("smoothness: it cannot be below strong_convexity.")
        return self


@dataclass(frozen=True)
class Supplied:
    """Objects passed from Python, which take the place of the recipe's names."""

    model: Any = None
    data: Any = None
    loss: Any = None
    adversary: Any = None

    @property
    def markers(self) -> dict[str, str]:
        """The settings that record which objects were passed."""
        passed = {
            "task.model": self.model,
            "task.data": self.data,
            "adversary.name": self.adversary,
        }
        return {key: FROM_PYTHON for key, value in passed.items() if value is not None}


class Split(NamedTuple):
    private: Examples
    held_out: Examples
    public: Examples


@dataclass(frozen=True)
class Task:
    """Loads on demand, so that accounting needs neither torch nor more data than it must."""

    settings: TaskSettings
    seed: int
    supplied: Supplied

    @property
    def records(self) -> int:
        return (self.settings.records or 1000) if self.synthetic else len(self.split.private)

    @property
    def synthetic(self) -> bool:
        return self.settings.data in SYNTHETIC

    @property
    def dimension(self) -> int:
        return (self.settings.dimension or 20) if self.synthetic else len(self.problem.start)

    def curvature(self, radius: float) -> Curvature | None:
        settings = self.settings
        if self.synthetic:
            return curvature.of_quadratic(*settings.curvature_range, self.records, radius)
        if settings.model != "linear" or self.supplied.loss is not None:
            return None
        return curvature.of_logistic(self.split.private.inputs, settings.regularization, radius)

    @cached_property
    def problem(self) -> Problem:
        from dpaudit.tasks import problem, quadratic

        return quadratic.build(self) if self.synthetic else problem.build(self)

    @cached_property
    def split(self) -> Split:
        everything, settings = self._load(), self.settings
        share = settings.test_share
        if share is None:
            share = 0.2 if settings.data in data.BUILT_IN else 0.0
        rng = randomness.generator(randomness.audit_seed(self.seed, randomness.Stream.SPLIT))
        held_out, rest = np.split(rng.permutation(len(everything)), [int(share * len(everything))])
        public, rest = np.split(rest, [int(settings.public_share * len(rest))])
        if (settings.records or 0) > len(rest):
            raise AuditError(
                f"task.records: only {len(rest)} records are left to train on, after "
                f"{len(held_out)} are held out and {len(public)} made public."
            )
        return Split(
            *(everything[rows] for rows in (np.sort(rest[: settings.records]), held_out, public))
        )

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
            hint = suggestion(settings.data, [*data.BUILT_IN, *SYNTHETIC])
            raise AuditError(f"task.data: {settings.data!r} is no built-in name or file. {hint}")
        if table if settings.standardize is None else settings.standardize:
            scaled = data.standardised(examples.inputs).astype(np.float32)
            return dataclasses.replace(examples, inputs=scaled)
        return examples
