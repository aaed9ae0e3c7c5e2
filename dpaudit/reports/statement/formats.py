"""A statement as Markdown, as JUnit, and as a record for OpenDP's deployments registry."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any
from xml.etree import ElementTree

from dpaudit.reports import wording
from dpaudit.reports.statement.joining import Entry, Joined

ENTRY_COLUMNS = ("Entry", "Value", "Basis", "Note")
PREMISE_COLUMNS = ("Premise", "Status", "By", "What the accountant assumes")
BASES = (
    "Measured: an audit observed it. Declared: it is the claim, follows from it, or is the owner's "
    "word. Unknown: neither."
)
_OUTCOMES = {"violated": "failure", "inconclusive": "error", None: "skipped"}
_OUTCOMES |= {"fails": "failure", "unsettled": "error", "not-checked": "skipped"}


def entry_rows(found: Joined) -> list[tuple[str, ...]]:
    return [(one.name, one.value, one.basis, one.note) for one in found.entries]


def premise_rows(found: Joined) -> list[tuple[str, ...]]:
    return [(p.name, p.status, ", ".join(p.audits) or "-", p.assumption) for p in found.premises]


def summary(found: Joined) -> str:
    if found.verdict == "consistent":
        findings = " Read the findings before relying on it." * bool(found.findings)
        return f"No audit refuted the claim. That is no proof of privacy.{findings}"
    return found.cause or "These audits measure the model, and test no claim."


def _in_words(entry: Entry) -> str:
    return f"{entry.value} ({entry.basis}). {entry.note}".strip()


def _warnings(found: Joined) -> list[str]:
    return [words for one in found.audits for words in one.warnings]


def _printable(words: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in words)


def _inert(words: str) -> str:
    """Text that Markdown shows as it is, with no markup, link or mathematics."""
    marks = r"[\\`*_\[\]<>|&$~#!@]|^[-+=]|:(?=//)|(?<=www)\."
    escaped = re.sub(marks, r"\\\g<0>", _printable(words).strip())
    return re.sub(r"^(\d+)([.)] )", r"\1\\\2", escaped)


def _table(columns: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(map(_inert, cells))} |" for cells in (columns, *lines))
    return "\n".join([head, "|---" * len(columns) + "|", *body])


def markdown(found: Joined) -> str:
    def section(title: str, lines: Sequence[str]) -> list[str]:
        return [f"## {title}", "\n".join(f"- {_inert(one)}" for one in lines)] if lines else []

    audits = [
        f"{one.name}, {one.date or 'undated'}: {one.verdict or 'no claim'}. {one.explanation}"
        + "".join(f" Warning: {words}" for words in one.warnings)
        + f" Command: {one.command}" * bool(one.command)
        for one in found.audits
    ]
    parts = [f"# {_inert(found.title)}", f"**{wording.title(found)}.** {_inert(summary(found))}"]
    parts += [_table(ENTRY_COLUMNS, entry_rows(found)), BASES]
    parts += ["## Premises", _table(PREMISE_COLUMNS, premise_rows(found))]
    parts += section("Findings", found.findings) + section("Not protected", found.not_protected)
    return "\n\n".join(parts + section("Audits", audits))


def junit(found: Joined) -> str:
    """A test for the verdict, for each audit and each premise. What is unsettled is an error."""
    cases: list[tuple[str, str, str | None, str]] = [
        ("statement", "verdict", found.verdict, summary(found))
    ]
    cases += [("audit", one.name, one.verdict, one.explanation) for one in found.audits]
    cases += [("premise", one.name, one.status, one.assumption) for one in found.premises]
    outcomes = [_OUTCOMES.get(case[2]) for case in cases]
    counts = {"failures": "failure", "errors": "error", "skipped": "skipped"}
    totals = {name: str(outcomes.count(tag)) for name, tag in counts.items()}
    totals |= {"name": _printable(found.title), "tests": str(len(cases))}
    suite = ElementTree.SubElement(root := ElementTree.Element("testsuites"), "testsuite", totals)
    properties = ElementTree.SubElement(suite, "properties")
    for entry in found.entries:
        value = _printable(_in_words(entry))
        ElementTree.SubElement(properties, "property", name=entry.name, value=value)
    for kind, remarks in (("Finding", found.findings), ("Warning", _warnings(found))):
        for words in remarks:
            ElementTree.SubElement(properties, "property", name=kind, value=_printable(words))
    for (group, name, status, words), outcome in zip(cases, outcomes, strict=True):
        case = ElementTree.SubElement(
            suite, "testcase", classname=f"dpaudit.{group}", name=_printable(name)
        )
        if outcome:
            ElementTree.SubElement(
                case, outcome, message=_printable(f"{status or 'no claim'}: {words}")
            )
    ElementTree.indent(root)
    return ElementTree.tostring(root, "us-ascii").decode()


def opendp(found: Joined) -> str:
    """A draft record, in JSON that is also YAML. The registry shows its strings as Markdown."""
    said = found.declared

    def known(words: str | None) -> str:
        return _inert(words or "Unknown")

    def value(name: str) -> str:
        return known(found.entry(name).value)

    notes = [f"Audited with dpaudit. {wording.title(found)}. {summary(found)}"]
    notes += [f"{one.name}: {_in_words(one)}" for one in found.entries]
    notes += [f"Premise {one.name}: {one.status}." for one in found.premises] + found.findings
    notes += [f"Warning: {words}" for words in _warnings(found)]
    if said.publication_date is None:
        notes.append("No publication date was declared, so this gives that of the last audit.")
    audited = max(filter(None, (one.date for one in found.audits)), default="Unknown")
    is_model = any(one.route != "black-box" for one in found.audits)
    deployment: dict[str, Any] = {
        "name": known(said.name or found.title),
        "data_curator": known(said.curator),
        "description": known(said.description),
        "intended_use": known(said.intended_use),
        "data_product_type": "Machine learning model" if is_model else "Summary statistics",
        "data_product_region": known(said.region),
        "publication_date": str(said.publication_date or audited),
    }
    deployment |= {"data_product_sector": said.sector} if said.sector else {}
    if found.epsilon is not None and found.epsilon < float("inf"):
        deployment["dp_flavor"] = {
            "name": "Approximate DP" if found.delta else "Pure DP",
            "data_domain": known(said.data),
            "unprotected_quantities": known(" ".join(found.not_protected)),
        }
        meaning = known(_in_words(found.entry("Privacy unit")))
        deployment["privacy_loss"] = {
            "privacy_unit": value("Privacy unit"),
            "privacy_unit_description": f"{meaning} Adjacency: {value('Adjacency')}.",
            "privacy_parameters": {"epsilon": found.epsilon, "delta": found.delta},
            "privacy_parameters_description": f"Gaussian-DP mu: {value('Mu')}.",
        }
        claim = known(found.entry("Epsilon").note)
        deployment["accounting"] = {
            "post_processing": known(said.post_processing),
            "composition": claim,
        }
    deployment["implementation"] = {
        "pre_processing_eda_hyperparameter_tuning": known(said.tuning),
        "mechanisms": "Libraries: {}. Commit: {}.".format(
            *map(value, ("Libraries", "Code's commit"))
        ),
        "justification": known(said.justification),
    }
    deployment["additional_information"] = "\n\n".join(map(_inert, notes))
    record = {"status": "Draft", "registry_authors": list(map(known, said.authors or ["Unknown"]))}
    written = json.dumps(record | {"tier": 2, "deployment": deployment}, indent=2)
    # YAML reads 1e-05 as text, and 1.0e-05 as a number.
    return re.sub(r'(?m)^( *"(?:epsilon|delta)": \d)e', r"\1.0e", written)
