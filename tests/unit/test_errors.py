"""Every error fits on one screen, and keeps its cause and its remedy."""

import contextlib
import json
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

import dpaudit
from dpaudit import AuditError
from dpaudit.core.plugins import user_code
from dpaudit.readers.columns import Format
from dpaudit.readers.examples import read_examples

RNG = np.random.default_rng(0)
NAMES = [f"{'measurement_' * 30}{i}" for i in range(300)]


@contextlib.contextmanager
def one_screen(pattern):
    with pytest.raises(AuditError, match=pattern) as caught:
        yield
    lines = f"Error: {caught.value}".splitlines()
    assert sum(len(line) // 80 + 1 for line in lines) <= 24


def test_a_long_message_keeps_both_ends():
    with one_screen(r"^cause: .*\.\.\..* The remedy\.$"):
        raise AuditError(f"cause: {list(range(10**5))}. The remedy.")


@pytest.mark.parametrize("text", ["end", "x" * 10**5 + "end", "line\n" * 500 + "end"], ids=len)
def test_a_long_traceback_keeps_its_last_frame_and_its_exception(text):
    source = "".join(f"def f{i}(text): f{i + 1}(text)\n" for i in range(80))
    exec(compile(f"{source}def f80(text): raise OSError(text)", "own.py", "exec"), own := {})
    with one_screen(r"(?s)^training failed:.*in f80\nOSError: .*end$"), user_code("training"):
        own["f0"](text)


def test_a_wide_table_with_long_names():
    classes = RNG.integers(2, size=(40, 300))
    pd.DataFrame(classes, columns=NAMES).to_csv("a.csv", index=False)
    with one_screen(r"among 1 \(.* more\. Name it with --member-column"):
        dpaudit.estimate(file="a.csv")
    with one_screen(r"more\. Name it with --label"):
        read_examples(Path("a.csv"), None, Format())
    with one_screen(r"no column 'zzz'.* more\.$"):
        read_examples(Path("a.csv"), "zzz", Format())
    assert np.array_equal(read_examples(Path("a.csv"), "1", Format()).labels, classes[:, 0])


def test_a_huge_cell():
    Path("a.json").write_text(json.dumps({"score": [0.5, "x" * 10**6], "member": [0, 1]}))
    with one_screen("row 2: the column 'score' holds 'x.*a score that is a number"):
        dpaudit.estimate(file="a.json")


def test_many_arrays_or_sheets():
    np.savez("a.npz", **{name[-200:]: RNG.random(i + 2) for i, name in enumerate(NAMES)})
    with one_screen("--in-column"):
        dpaudit.estimate(file="a.npz")
    with one_screen("expected the arrays.* more"):
        read_examples(Path("a.npz"), None, Format())
    book = openpyxl.Workbook()
    for name in NAMES[:60]:
        book.create_sheet(name[-30:]).append([0.5, 1])
    book.save("a.xlsx")
    with one_screen(r"more\. Name it with --sheet"):
        dpaudit.estimate(file="a.xlsx")
