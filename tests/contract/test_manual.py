"""The manual's generated page and its links. `make manual` runs its code."""

import re
import runpy

import pytest
from helpers import ROOT

import dpaudit

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "reports/README.md"]
PAGES += sorted(ROOT.glob("docs/**/*.md"))


def test_the_reference_is_that_of_the_docstrings_and_is_whole():
    page = runpy.run_path(str(ROOT / "docs/reference.py"))["page"]()
    assert page == (ROOT / "docs/reference.md").read_text("utf-8"), "Run docs/reference.py."
    assert all(f"### {name}\n" in page for name in dpaudit.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
