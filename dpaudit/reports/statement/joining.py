"""From the audits of one model to the entries of its statement."""

import itertools
import shlex
from collections.abc import Iterator, Sequence
from typing import Literal

from dpaudit import accountants
from dpaudit.accountants import gdp
from dpaudit.core.events import GaussianEvent
from dpaudit.core.rounding import down, up
from dpaudit.reports import rows, wording
from dpaudit.reports.statement.declared import Declared
from dpaudit.results.schema import BLACK_BOX, FORMAT, Outcome, Schema, Status, Verdict
from dpaudit.verdicts.evidence import PREMISES

Basis = Literal["measured", "declared", "unknown"]
_WORST_FIRST: tuple[Status, ...] = ("fails", "unsettled", "holds")
_ADJACENCY = {"add-remove": "Adding or removing one", "replace-one": "Replacing one"}
_NEVER_COVERED = [
    "Anything else that is published from the same data: other models, statistics and logs.",
    "Whatever the starting weights learned before this training.",
    "The number of records, which the accountants take as public.",
    "What can be inferred about a person from other people's records.",
]
_UNLINKED = (
    "Nothing shows that the script's check and the weights come from the same training. "
    "`dpaudit check --keep` hashes the weights that it watched being made."
)


class Entry(Schema):
    name: str
    value: str
    basis: Basis
    note: str = ""


class PremiseEntry(Schema):
    name: str
    status: Status
    audits: list[str]
    """Those that gave it this status."""
    assumption: str


class AuditEntry(Schema):
    name: str
    verdict: Verdict | None
    explanation: str
    date: str | None
    command: str | None


class Joined(Schema):
    """The fields of a statement."""

    format: int = FORMAT
    kind: str = "statement"
    title: str
    verdict: Verdict | None
    cause: str | None
    epsilon: float | None
    """The largest that any of the audits was given as its claim."""
    delta: float
    entries: list[Entry]
    premises: list[PremiseEntry]
    audits: list[AuditEntry]
    findings: list[str]
    not_protected: list[str]
    declared: Declared

    def entry(self, name: str) -> Entry:
        return next(one for one in self.entries if one.name == name)


def route(result: Outcome) -> str:
    """The kind of audit, in a few words."""
    if result.kind != "check":
        names = {"run": "trained models", "estimate": "supplied scores", "membership": "membership"}
        return names.get(result.kind or "", "gauge" if result.gauge else "canaries")
    if result.threat_model == BLACK_BOX:
        return "black-box check"
    return "script check" if wording.is_inspection(result) else "function check"


def joined(
    audits: dict[str, Outcome], verdict: Verdict | None, declared: Declared, require: Sequence[str]
) -> Joined:
    """`audits` are by their folders' names, and `verdict` is the one that covers them all."""
    named = {f"{route(one)} ({folder})": one for folder, one in audits.items()}
    results, premises = list(named.values()), [_premise(name, named) for name in PREMISES]
    claimed = [one for one in results if one.claim]
    doubts = list(_conflicts(results, claimed, declared))
    doubts += [
        f"--require asks for the premise {one.name!r}, which no audit checked."
        for one in premises
        if one.name in require and one.status == "not-checked"
    ]
    causes = [
        f"The {name} is {one.verdict}. {one.cause or ''}".strip()
        for name, one in named.items()
        if one.verdict not in ("consistent", None)
    ]
    weakest = max(claimed, key=lambda one: one.claim.epsilon if one.claim else 0, default=None)
    is_unlinked = any(map(wording.is_inspection, results)) and any(one.weights for one in results)
    is_unlinked &= not any(one.weights for one in results if wording.is_inspection(one))
    return Joined(
        title=f"Privacy statement for {declared.name or _subject(results)}",
        verdict="inconclusive" if doubts and verdict == "consistent" else verdict,
        cause=" ".join(causes + doubts) or None,
        epsilon=weakest.claim.epsilon if weakest and weakest.claim else None,
        delta=(weakest or results[0]).delta,
        entries=[*_guarantee(weakest, named, declared), *_identity(results, declared)],
        premises=premises,
        audits=[
            AuditEntry(
                name=name,
                verdict=one.verdict,
                explanation=wording.explanation(one),
                date=one.date,
                command=one.command,
            )
            for name, one in named.items()
        ],
        findings=[_UNLINKED] * is_unlinked + _distinct(w for one in results for w in one.findings),
        not_protected=[*declared.not_protected, *_uncovered(premises, declared), *_NEVER_COVERED],
        declared=declared,
    )


def _distinct(values: Iterator[str | None]) -> list[str]:
    return list(dict.fromkeys(filter(None, values)))


def _subject(results: Sequence[Outcome]) -> str:
    """The weights' file and the code, as far as they have names."""
    files = _distinct(name for one in results for name in one.weights)[:1]
    commands = [one.command or "" for one in results if one.kind == "check"]
    words = [shlex.split(line)[2:3] for line in commands if line.startswith("dpaudit check")]
    code = [word for some in words for word in some if not word.startswith("-")][:1]
    return ", trained by ".join(files + code) or "an unnamed model"


def _premise(name: str, named: dict[str, Outcome]) -> PremiseEntry:
    found = {audit: one.premises.get(name) for audit, one in named.items()}
    status = next((one for one in _WORST_FIRST if one in found.values()), None)
    audits = [audit for audit, own in found.items() if status and own == status]
    return PremiseEntry(
        name=name, status=status or "not-checked", audits=audits, assumption=rows.ASSUMED[name]
    )


def _conflicts(
    results: Sequence[Outcome], claimed: Sequence[Outcome], declared: Declared
) -> Iterator[str]:
    """Why these audits may not be of one model under one claim."""
    digests = [set(one.weights.values()) for one in results if one.weights]
    if any(first.isdisjoint(second) for first, second in itertools.combinations(digests, 2)):
        yield "The audits hashed different weights, so they may be of different models."
    epsilons = [one.claim.epsilon for one in claimed if one.claim]
    if len({one.delta for one in claimed}) > 1 or (
        epsilons and max(epsilons) > 1.02 * min(epsilons)
    ):
        yield "The audits tested different claims. The statement gives the largest epsilon."
    for what in ("unit", "adjacency"):
        if len(found := _distinct(getattr(one, what) for one in claimed)) > 1:
            yield f"The audits disagree on the {what}: {' and '.join(found)}."
    for commit in _distinct(one.commit for one in results) if declared.commit else ():
        if not commit.startswith(declared.commit or ""):
            yield f"The declared commit is not the one that was checked, {commit}."


def _entry(name: str, measured: object = None, declared: object = None, note: str = "") -> Entry:
    """What was measured comes before what was declared."""
    if measured:
        return Entry(name=name, value=str(measured), basis="measured", note=note)
    if declared:
        return Entry(name=name, value=str(declared), basis="declared", note=note)
    return Entry(name=name, value="Unknown", basis="unknown")


def _guarantee(
    weakest: Outcome | None, named: dict[str, Outcome], declared: Declared
) -> Iterator[Entry]:
    watched = [one for one in named.values() if wording.is_inspection(one)]
    is_seen = any(one.premises.get("sensitivity") == "holds" for one in watched)
    unit, claim = weakest and f"One {weakest.unit}", weakest and weakest.claim
    meaning = f"Declared to be: {declared.privacy_unit}" if declared.privacy_unit else ""
    yield _entry("Privacy unit", is_seen and unit, unit, meaning)
    adjacency = weakest and _ADJACENCY.get(weakest.adjacency or "", weakest.adjacency)
    yield _entry("Adjacency", None, adjacency)
    yield _entry("Epsilon", None, claim and up(claim.epsilon), claim.description if claim else "")
    yield _entry("Delta", None, weakest and f"{weakest.delta:g}")
    note = "Gaussian DP: an upper bound, computed from the claim"
    yield _entry("Mu", None, weakest and _mu(weakest, list(named.values())), note)
    for name, one in named.items():
        for row in rows.comparisons(one):
            if row.name == "Noise multiplier" and row.found != "-":
                yield _entry("Noise multiplier", row.found, note=f"By the {name}: {row.note}")
        if wording.is_inspection(one) and one.epsilon_upper is not None:
            note = f"An accountant's bound for the noise, batches and steps that the {name} saw"
            yield _entry("Epsilon as it ran", f"At most {up(one.epsilon_upper)}", note=note)
        if wording.has_bounds(one):
            note = f"By the {name}, at {wording.percent(one.confidence)} confidence"
            yield _entry("Lower bound on epsilon", down(one.epsilon_lower), note=note)


def _mu(weakest: Outcome, results: Sequence[Outcome]) -> str | None:
    """From the parameters of DP-SGD, if any audit was given them for this very epsilon."""
    assert weakest.claim is not None
    for claim in (one.claim for one in (weakest, *results) if one.delta == weakest.delta):
        if claim and claim.noise_multiplier and claim.sample_rate and claim.steps:
            event = GaussianEvent(claim.noise_multiplier, claim.steps, claim.sample_rate)
            if claim.epsilon >= weakest.claim.epsilon / 1.001:
                found = gdp.summary(accountants.account(event, weakest.delta))
                return up(found[0]) if found else None
    return None


def _identity(results: Sequence[Outcome], declared: Declared) -> Iterator[Entry]:
    files = {digest: name for one in results[::-1] for name, digest in one.weights.items()}
    yield _entry("Model's SHA-256", "; ".join(f"{name}: {d}" for d, name in files.items()))
    sizes = _distinct(one.records and f"{one.records:,}" for one in results)  # type: ignore[misc]
    stated = declared.records and f"{declared.records:,}"
    note = f"Declared: {stated}" if stated and sizes and sizes != [stated] else ""
    yield _entry("Records", " or ".join(sizes), stated, note)
    yield _entry("Data", None, declared.data)
    yield _entry("Code's commit", "; ".join(_distinct(r.commit for r in results)), declared.commit)
    trained = [one.versions for one in results if one.kind == "check"]
    loaded = _distinct(f"{k} {v}" for found in trained for k, v in found.items())
    yield _entry("Libraries", ", ".join(loaded), note="As loaded while the code was checked")
    accepted = _distinct(name for one in results for name in one.accepted)
    note = "Findings that would otherwise void the claim" * bool(accepted)
    yield _entry("Accepted", None, ", ".join(accepted) or "Nothing", note)
    yield _entry("Tuning on private data", None, declared.tuning)


def _uncovered(premises: Sequence[PremiseEntry], declared: Declared) -> Iterator[str]:
    for one in premises:
        if one.status != "holds":
            known = "It is false that" if one.status == "fails" else "No audit showed that"
            yield f"{known} {one.assumption[0].lower()}{one.assumption[1:]} ({one.name})."
    if not declared.tuning:
        yield "Any tuning or choice of models that looked at the private data."
