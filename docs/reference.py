"""Write the API reference from the docstrings: `python docs/reference.py`."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import dpaudit
from dpaudit.core.training import Release
from dpaudit.reports.display import AccountantResult
from dpaudit.reports.statement.display import Statement

PAGE = Path(__file__).with_suffix(".md")
OPENING = """# API reference

`python docs/reference.py` writes this page from the docstrings. `dpaudit COMMAND --help` lists each
command's flags, and `dpaudit init NAME` a recipe's keys. The tests run the examples, which need
`import dpaudit, torch` and `import numpy as np`."""
FUNCTIONS = (
    "run plan init report statement account estimate check read_data private plant strip "
    "audit_checkpoint audit_membership"
)
SECTIONS = {
    "Functions": {name: getattr(dpaudit, name) for name in [*FUNCTIONS.split(), "test_accountant"]},
    "Results": {
        "Result": (dpaudit.Result, "plot", "to_frame", "to_json"),
        "Sweep": (dpaudit.Sweep,),
        "The result of test_accountant": (AccountantResult, "plot"),
        "The result of statement": (Statement, "to_html", "to_markdown", "to_junit", "to_opendp"),
        "AuditError": (dpaudit.AuditError,),
    },
    "In a test suite": {
        "testing.assert_private": dpaudit.testing.assert_private,
        "testing.assert_mechanism": dpaudit.testing.assert_mechanism,
    },
    "Your own adversary": {
        "Setup": (dpaudit.Setup, "built_in", "shadows", "paired_shadows", "records", "pushing"),
        "Strategy": (dpaudit.Strategy,),
        "Canary": (dpaudit.Canary,),
        "The release that an attack gets": (Release,),
    },
    "Your own mechanism": {
        "extend.Mechanism": (
            dpaudit.extend.Mechanism,
            *("update", "privacy_event", "accountant", "gaussian_steps"),
        ),
        "extend.Step": (dpaudit.extend.Step, "clipped_sum", "scaled_sum", "slope_sums", "noise"),
        "extend.GaussianEvent": (dpaudit.extend.GaussianEvent,),
    },
}


def prose(thing):
    """A docstring as Markdown, with each entry of Args, Returns and Raises as a bullet."""
    parts = []
    for paragraph in inspect.getdoc(thing).split("\n\n"):
        heading, _, body = paragraph.partition(":\n")
        if heading == "Example":
            parts.append(f"```pycon\n{textwrap.dedent(body)}\n```")
            continue
        if heading not in ("Args", "Returns", "Raises"):
            parts.append(paragraph)
            continue
        entries = re.split(r"\n(?=\S)", textwrap.dedent(body))
        bullets = [re.sub(r"^([\w, ]+):", r"`\1`:", " ".join(entry.split())) for entry in entries]
        lead = "" if heading == "Args" else f"{heading} "
        parts.append("\n".join(wrapped(f"- {lead}{bullet}") for bullet in bullets))
    return "\n\n".join(parts)


def wrapped(words):
    return textwrap.fill(words, 100, subsequent_indent="  ", break_on_hyphens=False)


def signature(name, function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return f"```text\n{wrapped(f'{name}{inspect.Signature(bare)}')}\n```"


def attributes(kind):
    """A bullet for each public field of the class itself, with the string that follows it."""
    body = ast.parse(textwrap.dedent(inspect.getsource(kind))).body[0].body
    for node, following in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.AnnAssign) and not (name := node.target.id).startswith("_"):
            words = following.value.value if isinstance(following, ast.Expr) else ""
            yield wrapped(f"- `{name}`{': ' * bool(words)}{' '.join(words.split())}")


def entry(name, thing):
    if callable(thing):
        return [f"### {name}", signature(f"dpaudit.{name}", thing), prose(thing)]
    kind, *methods = thing
    parts = [f"### {name}", prose(kind), "\n".join(attributes(kind))]
    for method in methods:
        parts += [signature(f".{method}", getattr(kind, method)), prose(getattr(kind, method))]
    return parts


def page():
    parts = [OPENING]
    for title, things in SECTIONS.items():
        parts += [f"## {title}", *(part for pair in things.items() for part in entry(*pair))]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
