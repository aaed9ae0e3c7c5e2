"""The manual's generated page and its links. `make manual` runs its code."""

import doctest
import re
import runpy

import numpy as np
import pytest
import torch
from helpers import ROOT

import dpaudit

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "reports/README.md"]
PAGES += sorted(ROOT.glob("docs/**/*.md"))
FUNCTIONS = {name: getattr(dpaudit, name) for name in dpaudit.__all__ if name.islower()}
FUNCTIONS |= {
    name: getattr(dpaudit.testing, name) for name in ("assert_private", "assert_mechanism")
}


def test_the_reference_is_that_of_the_docstrings_and_is_whole():
    page = runpy.run_path(str(ROOT / "docs/reference.py"))["page"]()
    assert page == (ROOT / "docs/reference.md").read_text("utf-8"), "Run docs/reference.py."
    assert all(f"### {name}\n" in page for name in dpaudit.__all__)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_public_function_has_an_example_that_holds(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    names = {"dpaudit": dpaudit, "np": np, "torch": torch}
    example = doctest.DocTestParser().get_doctest(FUNCTIONS[name].__doc__, names, name, None, 0)
    failed, tried = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert tried and not failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
