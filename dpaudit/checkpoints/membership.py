"""Membership inference on a model that was trained without canaries."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dpaudit.attacks import membership
from dpaudit.checkpoints import language
from dpaudit.checkpoints.scoring import Checkpoint, nan_findings, scores_under
from dpaudit.core.errors import AuditError, suggestion
from dpaudit.estimators import one_run
from dpaudit.estimators.ranks import Ranking
from dpaudit.estimators.samples import IndependentRuns, ManyCanaries
from dpaudit.readers.columns import Format
from dpaudit.readers.examples import read_together
from dpaudit.readers.texts import read_texts
from dpaudit.results import provenance, store
from dpaudit.results.audit import Audit
from dpaudit.tasks import data
from dpaudit.verdicts import metrics
from dpaudit.verdicts.claim import ClaimSettings
from dpaudit.verdicts.evidence import (
    NO_DESIGN,
    ONE_RUN_ASSUMPTION,
    UNKNOWN_SPLIT,
    Evidence,
    nan_lowest,
)
from dpaudit.verdicts.judge import Policy, judge
from dpaudit.verdicts.tests import AttackTest

Margins = tuple[np.ndarray, list[int], list[str], list[str]]
"""Those of all records under each model; the sets' sizes; warnings; and what was read."""
_ATTACKS = ("loss", "lira", "rmia")
_RMIA_OFFSET = 0.3
_REMEDY = 'To test the claim, plant the gauge before training: dpaudit.plant(..., "gauge").'
_SPLIT = (
    "It was declared, and not checked, that a fair coin decided which records were members. If the "
    "two sets differ in source, time or preprocessing, the bounds measure that difference instead."
)


@dataclass(frozen=True)
class MembershipAttack:
    """An attack by name, with the reference models and records that calibrate it."""

    name: str
    references: Sequence[Any]
    trained_on: Any
    population: Any

    def __post_init__(self) -> None:
        if self.name not in _ATTACKS:
            hint = suggestion(self.name, _ATTACKS)
            raise AuditError(f"attack: unknown attack {self.name!r}. {hint}")
        if (self.name == "loss") == bool(len(self.references)):
            raise AuditError(
                "references: 'lira' and 'rmia' need reference models, and 'loss' takes none."
            )

    def scores(self, margins: np.ndarray, count: int) -> np.ndarray:
        """The first `count` records' scores, from `margins` [1 + references, records].

        Any further records are the population.
        """
        target, others = margins[0, :count], margins[1:, :count]
        trained_on = self._trained_on(others.shape)
        if self.name == "loss":
            return target
        if self.name == "lira":
            return membership.lira(target, others, trained_on)
        ratios = membership.rmia_ratios(target, others, trained_on, _RMIA_OFFSET)
        if self.population is None:
            return membership.rmia(ratios, ratios)
        beyond = membership.rmia_ratios(margins[0, count:], margins[1:, count:], None, _RMIA_OFFSET)
        return membership.rmia(ratios, beyond)

    def _trained_on(self, shape: tuple[int, ...]) -> np.ndarray | None:
        if self.trained_on is None:
            return None
        table = np.asarray(self.trained_on, bool)
        if table.shape != shape or table.all(axis=0).any() or not table.any(axis=0).all():
            raise AuditError(
                f"trained_on: expected the shape {shape}, with each record in some references but "
                "not all."
            )
        return table


@dataclass(frozen=True)
class Tables:
    """How the files of records are to be read."""

    label: str | None
    drop: Sequence[str]
    form: Format

    def read(self, sources: Sequence[Any]) -> list[data.Examples]:
        """Each set of records. The files' columns are matched by name to those of the first."""
        paths = [Path(one) for one in sources if isinstance(one, str | os.PathLike)]
        files = map(data.from_file, read_together(paths, self.label, self.form, self.drop))
        return [
            next(files) if isinstance(one, str | os.PathLike) else data.from_object(one)
            for one in sources
        ]

    @property
    def options(self) -> dict[str, Any]:
        form = self.form
        found = {"label": self.label, "drop": [*self.drop], "sheet": form.sheet}
        header = {} if form.header is None else {"header" if form.header else "no_header": True}
        return found | {"decimal": form.decimal} | header


def audit(
    trained: Checkpoint,
    members: Any,
    non_members: Any,
    attack: MembershipAttack,
    claimed: ClaimSettings,
    policy: Policy,
    out: store.Place | None,
    tables: Tables,
    fair_coin: bool,
) -> Audit:
    """Score the model's training records and as many held-out ones, and judge the scores."""
    given = (members, non_members, attack.population)
    parts = [part for part in given if part is not None]
    measure = _of_texts if language.is_model(trained) else _of_examples
    margins, sizes, notes, read = measure(trained, attack, tables, parts, fair_coin)
    member = _member(sizes, fair_coin)
    scores = attack.scores(margins, len(member))
    ranked = nan_lowest(scores)
    ranking = IndependentRuns(Ranking.of(ranked[member], ranked[~member]))
    evidence = Evidence(
        [AttackTest(ranking, ranked[None], member[None])],
        "final-model",
        "add-remove",
        [f"The records of one trained model were scored by the {attack.name!r} attack."],
        warnings=notes,
        read=read,
        findings=nan_findings(scores),
        no_bound=UNKNOWN_SPLIT.format(flag="--fair-coin"),
        upper=claimed.upper,
    )
    if fair_coin:
        evidence = _with_bounds(evidence, ManyCanaries(ranked[None], member[None], False), claimed)
    options = {"model": trained.model, "attack": attack.name, "reference": list(attack.references)}
    options |= tables.options | {"fair_coin": fair_coin or None} | policy.options
    command = provenance.call(
        "membership", [trained.weights, members, non_members], options | claimed.model_dump()
    )
    if attack.trained_on is not None or attack.population is not None:  # They have no flags.
        command = None
    others = trained.model, *attack.references, *given
    origin = provenance.of_model("membership", command, trained.weights, *others)
    return store.save_scored(judge(evidence, claimed.claim, claimed, origin, policy), out)


def _member(sizes: Sequence[int], fair_coin: bool) -> np.ndarray:
    member = np.arange(sizes[0] + sizes[1]) < sizes[0]
    if fair_coin:
        one_run.require_fair_coins(member)
    return member


def _of_examples(
    trained: Checkpoint,
    attack: MembershipAttack,
    tables: Tables,
    parts: Sequence[Any],
    fair_coin: bool,
) -> Margins:
    sets = tables.read(parts)
    _member(sizes := [*map(len, sets)], fair_coin)
    if len({part.inputs.shape[1:] for part in sets}) > 1:
        raise AuditError("non_members: their inputs do not have the shape of the members'.")
    inputs = np.concatenate([part.inputs for part in sets])
    labels = np.concatenate([part.targets for part in sets])
    margins = scores_under(
        trained.model,
        [trained.weights, *attack.references],
        lambda model: membership.margins(model, inputs, labels),
    )
    notes = list(dict.fromkeys(note for part in sets for note in part.notes))
    return margins, sizes, notes, [words for part in sets for words in part.read]


def _of_texts(
    trained: Checkpoint,
    attack: MembershipAttack,
    tables: Tables,
    parts: Sequence[Any],
    fair_coin: bool,
) -> Margins:
    files = [Path(one) for one in parts if isinstance(one, str | os.PathLike)]
    read = {path: read_texts(path, tables.drop) for path in files}
    sets = [read[Path(one)] if isinstance(one, str | os.PathLike) else [*one] for one in parts]
    if not all(some and all(isinstance(text, str) and text for text in some) for some in sets):
        raise AuditError(
            "members: a language model's folder needs texts. A classifier needs --model."
        )
    _member(sizes := [*map(len, sets)], fair_coin)
    texts = [text for some in sets for text in some]
    margins, notes = language.margins(Path(trained.weights), attack.references, texts)
    if shared := len({*sets[0]} & {*sets[1]}):
        notes.append(f"{shared:,} texts are in both sets, which weakens the attack.")
    return (
        margins,
        sizes,
        notes,
        [f"{len(some):,} texts from {path.name}." for path, some in read.items()],
    )


def _with_bounds(evidence: Evidence, sample: ManyCanaries, claimed: ClaimSettings) -> Evidence:
    return replace(
        evidence,
        tests=[AttackTest(sample, sample.scores, sample.member)],
        assumptions=[*evidence.assumptions, ONE_RUN_ASSUMPTION],
        warnings=[_SPLIT, *([NO_DESIGN] if claimed.claim else []), *evidence.warnings],
        no_bound=None,
        if_too_small=_REMEDY,
        if_too_weak=_REMEDY,
        estimates=metrics.of_one_run(sample, claimed),
    )
