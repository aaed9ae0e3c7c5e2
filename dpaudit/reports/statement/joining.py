"""From the audits of one model to the entries of its statement."""

from collections.abc import Iterator, Sequence
from typing import Literal

from dpaudit import accountants
from dpaudit.accountants import gdp
from dpaudit.core.events import GaussianEvent
from dpaudit.core.rounding import down, up
from dpaudit.reports import routes, rows, wording
from dpaudit.reports.statement.declared import Declared
from dpaudit.reports.statement.doubts import of as doubts_of
from dpaudit.reports.statement.doubts import whole_claim
from dpaudit.reports.wording import distinct
from dpaudit.results.schema import FORMAT, Outcome, Route, Schema, Status, Verdict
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
_FROM_A_CHECK = ("Epsilon as it ran", "Records", "Code's commit", "Libraries")
_UNLINKED = (
    "Nothing shows that the code's check and the weights come from the same training. "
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
    route: Route
    verdict: Verdict | None
    explanation: str
    warnings: list[str]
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


def joined(
    audits: dict[str, Outcome], verdict: Verdict | None, declared: Declared, require: Sequence[str]
) -> Joined:
    """`audits` are by their folders' names, and `verdict` is the one that covers them all."""
    named = {f"{routes.of(one).name} ({folder})": one for folder, one in audits.items()}
    results, premises = list(named.values()), [_premise(name, named) for name in PREMISES]
    claimed = filter(whole_claim, results)
    weakest = max(claimed, key=lambda one: one.claim.epsilon if one.claim else 0, default=None)
    doubts = list(doubts_of(named, weakest, declared.commit))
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
    checks = [one.weights for one in results if one.kind == "check"]
    is_unlinked = bool(checks) and not any(checks) and any(one.weights for one in results)
    entries = [*_guarantee(weakest, named, declared), *_identity(results, declared)]
    return Joined(
        title=f"Privacy statement for {declared.name or _subject(results)}",
        verdict="inconclusive" if doubts and verdict == "consistent" else verdict,
        cause=" ".join(causes + doubts) or None,
        epsilon=weakest.claim.epsilon if weakest and weakest.claim else None,
        delta=(weakest or results[0]).delta,
        entries=[_of_other_run(one) if is_unlinked else one for one in entries],
        premises=premises,
        audits=[
            AuditEntry(
                name=name,
                route=one.route,
                verdict=one.verdict,
                explanation=routes.of(one).explanation(),
                warnings=one.warnings,
                date=one.date,
                command=one.command,
            )
            for name, one in named.items()
        ],
        findings=[_UNLINKED] * is_unlinked + distinct(w for one in results for w in one.findings),
        not_protected=[*declared.not_protected, *_uncovered(premises, declared), *_NEVER_COVERED],
        declared=declared,
    )


def _of_other_run(entry: Entry) -> Entry:
    """An entry from a check whose run may not be the one that made the weights."""
    if entry.name not in _FROM_A_CHECK or entry.basis != "measured":
        return entry
    return Entry.like(entry, note=f"In the check's run, which may be another. {entry.note}".strip())


def _subject(results: Sequence[Outcome]) -> str:
    """The weights' file and the code, as far as they have names."""
    audited = sorted(results, key=lambda one: routes.of(one).watches)  # A script may write many.
    files = distinct(name for one in audited for name in one.weights)[:1]
    code = distinct(one.code for one in results)[:1]
    return " and ".join(files + code) or "an unnamed model"


def _premise(name: str, named: dict[str, Outcome]) -> PremiseEntry:
    found = {audit: one.premises.get(name) for audit, one in named.items()}
    if any(one.weights for one in named.values() if one.kind == "check"):
        # Another check may have had other arguments, so it cannot vouch for the kept run.
        others = [audit for audit, one in named.items() if one.kind == "check" and not one.weights]
        found |= {audit: None for audit in others if found[audit] == "holds"}
    status = next((one for one in _WORST_FIRST if one in found.values()), None)
    audits = [audit for audit, own in found.items() if status and own == status]
    return PremiseEntry(
        name=name, status=status or "not-checked", audits=audits, assumption=rows.ASSUMED[name]
    )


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
    watched = [one for one in named.values() if routes.of(one).watches]
    is_seen = any(one.premises.get("sensitivity") == "holds" for one in watched)
    unit, claim = weakest and f"One {weakest.unit}", weakest and weakest.claim
    meaning = f"Declared to be: {declared.privacy_unit}" if declared.privacy_unit else ""
    yield _entry("Privacy unit", is_seen and unit, unit, meaning)
    adjacency = weakest and _ADJACENCY.get(weakest.adjacency or "", weakest.adjacency)
    yield _entry("Adjacency", None, adjacency)
    yield _entry(
        "Epsilon", None, claim and up(claim.epsilon), wording.described(claim) if claim else ""
    )
    yield _entry("Delta", None, weakest and f"{weakest.delta:g}")
    note = "Gaussian DP: an upper bound, computed from the claim"
    yield _entry("Mu", None, weakest and _mu(weakest, list(named.values())), note)
    for name, one in named.items():
        if one.apparent_noise_multiplier is not None or one.apparent_noise_interval:
            for row in rows.noise(one):
                yield _entry("Noise multiplier", row.found, note=f"By the {name}: {row.note}")
        if routes.of(one).watches and one.epsilon_upper is not None and not one.stopped_after:
            note = f"An accountant's bound for the noise, batches and steps that the {name} saw"
            yield _entry("Epsilon as it ran", f"At most {up(one.epsilon_upper)}", note=note)
        if wording.has_bounds(one):
            note = f"By the {name}, at {wording.percent(one.confidence)} confidence"
            yield _entry("Lower bound on epsilon", down(one.epsilon_lower), note=note)


def _mu(weakest: Outcome, results: Sequence[Outcome]) -> str | None:
    """From the parameters of DP-SGD, if any audit was given them for this very epsilon."""
    assert weakest.claim is not None
    for claim in (one.claim for one in (weakest, *results) if one.delta == weakest.delta):
        if (
            claim
            and not claim.is_partial
            and claim.noise_multiplier
            and claim.sample_rate
            and claim.steps
        ):
            event = GaussianEvent(claim.noise_multiplier, claim.steps, claim.sample_rate)
            if claim.epsilon >= weakest.claim.epsilon / 1.001:
                found = gdp.summary(accountants.account(event, weakest.delta))
                return up(found[0]) if found else None
    return None


def _identity(results: Sequence[Outcome], declared: Declared) -> Iterator[Entry]:
    files = {digest: name for one in results[::-1] for name, digest in one.weights.items()}
    yield _entry("Model's SHA-256", "; ".join(f"{name}: {d}" for d, name in files.items()))
    checks = [one for one in results if one.kind == "check"]
    checks = [one for one in checks if one.weights] or checks  # A kept run made the model itself.
    sizes = distinct(one.records and f"{one.records:,}" for one in checks)  # type: ignore[misc]
    stated = declared.records and f"{declared.records:,}"
    note = f"Declared: {stated}" if stated and sizes and sizes != [stated] else ""
    if sizes and (gauge := next((one.gauge for one in results if one.route == "gauge"), None)):
        note = f"The gauge added {gauge.records:,} records to the data. {note}".strip()
    yield _entry("Records", " or ".join(sizes), stated, note)
    yield _entry("Data", None, declared.data)
    yield _entry("Code's commit", "; ".join(distinct(r.commit for r in checks)), declared.commit)
    loaded = distinct(f"{k} {v}" for one in checks for k, v in one.versions.items())
    yield _entry("Libraries", ", ".join(loaded), note="As loaded while the code was checked")
    accepted = distinct(name for one in results for name in one.accepted)
    note = "Findings that would otherwise void the claim" * bool(accepted)
    yield _entry("Accepted", None, ", ".join(accepted) or "Nothing", note)
    yield _entry("Tuning on private data", None, declared.tuning)


def _uncovered(premises: Sequence[PremiseEntry], declared: Declared) -> Iterator[str]:
    for one in premises:
        if one.status != "holds":
            known = "This premise fails:" if one.status == "fails" else "No audit showed that"
            yield f"{known} {one.assumption[0].lower()}{one.assumption[1:]} ({one.name})."
    if not declared.tuning:
        yield "Any tuning or choice of models that looked at the private data."
