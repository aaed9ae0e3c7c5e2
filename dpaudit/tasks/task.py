"""The data and the model that a recipe's [task] section stands for."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dpaudit.core import randomness
from dpaudit.core.errors import AuditError, suggestion
from dpaudit.core.events import Curvature
from dpaudit.readers.columns import Format
from dpaudit.readers.examples import read_examples
from dpaudit.tasks import curvature, data
from dpaudit.tasks.data import Examples, Split
from dpaudit.tasks.settings import FROM_PYTHON, SYNTHETIC, Supplied, TaskSettings

if TYPE_CHECKING:
    from dpaudit.tasks.problem import Problem


@dataclass(frozen=True)
class Task:
    """A recipe's data and model, loaded on demand.

    So accounting needs neither torch nor more data than it must.
    """

    settings: TaskSettings
    seed: int
    supplied: Supplied
    is_trial: bool = False
    """Whether its training is only timed."""

    @property
    def records(self) -> int:
        return self.settings.synthetic_shape[0] if self.synthetic else len(self.split.private)

    @property
    def synthetic(self) -> bool:
        return self.settings.data in SYNTHETIC

    @property
    def dimension(self) -> int:
        return self.settings.synthetic_shape[1] if self.synthetic else len(self.problem.start)

    @property
    def _standardizes(self) -> bool:
        name = self.settings.data
        is_file = name not in (FROM_PYTHON, *data.BUILT_IN, *SYNTHETIC)
        is_table = is_file and Path(name).suffix.lower() not in (".npy", ".npz")
        return is_table if self.settings.standardize is None else self.settings.standardize

    @property
    def is_standardised(self) -> bool:
        """Whether each record's features depend on the other records, through their statistics."""
        return not self.synthetic and (self._standardizes or self.settings.data == "randhie")

    def curvature(self, radius: float, canaries: int = 1) -> Curvature | None:
        """The constants, on the ball of this radius, of the losses that `canaries` leave."""
        settings = self.settings
        if self.synthetic:
            return curvature.of_quadratic(*settings.curvature_range, self.records, radius, canaries)
        is_supplied = self.supplied.loss is not None or self.supplied.model is not None
        if settings.model != "linear" or is_supplied:
            return None
        return curvature.of_logistic(
            self.split.private.inputs, settings.regularization, radius, canaries
        )

    @cached_property
    def problem(self) -> Problem:
        from dpaudit.tasks import problem, quadratic

        if self.synthetic:
            return quadratic.build(self.settings)
        return problem.build(self.settings, self.supplied, self.split, self.seed, self.is_trial)

    @cached_property
    def split(self) -> Split:
        everything = self._load()
        settings = self.settings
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
        settings = self.settings
        if self.supplied.data is not None:
            examples = data.from_object(self.supplied.data)
        elif settings.data in data.BUILT_IN:
            if settings.drop:
                raise AuditError("task.drop: only a table from a file has columns to drop.")
            examples = data.BUILT_IN[settings.data](settings.folder)
        elif settings.data == FROM_PYTHON:
            raise AuditError("task.data: this audit's data came from Python. Pass `data=` again.")
        elif Path(settings.data).is_file():
            form = Format(settings.decimal, settings.header, settings.sheet, in_recipe=True)
            found = read_examples(Path(settings.data), settings.label, form, settings.drop or ())
            examples = data.from_file(found)
        else:
            hint = suggestion(settings.data, [*data.BUILT_IN, *SYNTHETIC])
            raise AuditError(f"task.data: {settings.data!r} is no built-in name or file. {hint}")
        if self._standardizes:
            scaled = data.standardised(examples[np.arange(len(examples))].inputs).astype(np.float32)
            return dataclasses.replace(examples, inputs=scaled)
        return examples
