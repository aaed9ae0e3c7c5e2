"""A statement as users hold it."""

from pathlib import Path

from pydantic import Field

from dpaudit.reports import page, text, wording
from dpaudit.reports.statement import formats
from dpaudit.reports.statement.joining import Joined


class Statement(Joined):
    """One model's privacy, as far as its audits show it.

    It has a `verdict` and its `cause`, `entries` that are each measured, declared or unknown, the
    seven `premises`, the `audits`, and what is `not_protected`.
    """

    report: Path | None = Field(None, exclude=True)
    """Where `report.html` was written."""

    def to_html(self) -> str:
        """One page that needs no other file."""
        return page.fill("statement.html", found=self, formats=formats)

    def to_markdown(self) -> str:
        """For a model card or a pull request."""
        return formats.markdown(self)

    def to_junit(self) -> str:
        """For a CI system: a test for the verdict, for each audit and for each premise."""
        return formats.junit(self)

    def to_opendp(self) -> str:
        """A draft record for OpenDP's deployments registry, in JSON that is also YAML."""
        return formats.opendp(self)

    def __str__(self) -> str:
        entries = [(one.name, one.basis, one.value) for one in self.entries]
        premises = [row[:3] for row in (formats.PREMISE_COLUMNS, *formats.premise_rows(self))]
        parts = [self.title, wording.title(self), text.paragraph(formats.summary(self))]
        parts += [text.table(entries, ()), text.table(premises, ())]
        return "\n\n".join(parts + text.remarks([], self.findings))
