"""The black-box check as users run it: files, the witness, resuming, and real libraries."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, cli, fresh_cli
from releases import TABLE, VALUES, checked, total

import dpaudit
from dpaudit import AuditError
from dpaudit.blackbox.searched.witness import Secrets

LIBRARIES = Path(sys.prefix, "libraries")
QUICK = {"epsilon": 1.0, "delta": 0, "runs": 20_000, "progress": False}
NAMES = """
import numpy as np

def release(table):
    rare = [town for town, count in table["town"].value_counts().items() if count < 2]
    return {f"only {town.upper()}": table["pay"].max() for town in rare}
"""


def write(source):
    Path("code.py").write_text(f"import numpy as np\n{source}")
    return "code.py:release"


def test_a_violation_has_a_witness_that_runs_and_no_cell_of_the_data():
    pay = np.arange(40) * 1013 + 20_417
    TABLE.assign(pay=pay).to_csv("data.csv", sep=";", decimal=",", index=False)
    words = ["check", write(NAMES), "--data", "data.csv", "--epsilon", "1", "--delta", "0"]
    done = cli(*words, "--out", "a")
    assert done.returncode == 1 and "def happens" in done.stdout
    stored = [
        path.read_bytes() for path in Path("a").glob("*.*") if path.suffix not in (".png", ".pdf")
    ]
    for block in Path("a/blocks").iterdir():
        stored.append(repr(dict(np.load(block))).encode())
    stored = [text.partition(b"base64")[0].lower() for text in (*stored, done.stdout.encode())]
    for cell in ("ashby", "brill", "crewe", str(pay.max())):
        assert not any(cell.encode() in text for text in stored)
    again = subprocess.run([sys.executable, "a/witness.py"], capture_output=True, check=True)
    result = dpaudit.report("a")
    assert tuple(json.loads(again.stdout)) == result.witness.frequencies
    assert (result.delta, result.adjacency, result.unit) == (0, "add-remove", "record")
    assert set(result.hashes) == {"code.py", "data.csv"} and len(result.premises) == 7


def test_the_data_are_shown_only_when_asked_for():
    def towns(table):
        return sorted(set(table["town"]))

    bounds = {"town": ["Ashby", "Brill", "Crewe"]}
    assert "Ashby" not in checked(towns, TABLE, bounds=bounds).witness.code
    assert "Ashby" in checked(towns, TABLE, bounds=bounds, show_data=True).witness.code
    pairs = [(np.array([1234.5]), np.array([0.0]))]
    assert "1234.5" not in checked(np.sum, None, pairs).witness.code
    assert "1234.5" in checked(np.sum, None, pairs, show_data=True).witness.code


@pytest.mark.parametrize(
    "value", ["Ada King", "to ada", "KING!", b"Ada King", 90210, -271.5, "zip 90210", "it's"]
)
def test_a_hidden_value_is_the_same_value(value):
    rows = [["Ada King", 90210, -271.5, "it's"]]
    hidden = Secrets({"rows": rows}).hidden(repr(value))
    assert eval(hidden, {"rows": rows, "re": __import__("re")}) == value
    assert not any(word in hidden.lower() for word in ("ada", "king", "90210", "271", "it's"))


@pytest.mark.slow
def test_an_interrupted_check_resumes_with_the_same_result():
    code = write("rng = np.random.default_rng()\nrelease = lambda x: len(x) + rng.laplace()")
    whole = dpaudit.check(code, data=VALUES, out="a", **QUICK)
    Path("a/result.json").unlink()
    for block in sorted(Path("a/blocks").glob("count-*"))[-2:]:
        block.unlink()
    resumed = dpaudit.check(code, data=VALUES, out="a", workers=1, **QUICK)
    assert "stored runs were reused" in resumed.warnings[-1]
    assert whole.verdict == "consistent" and resumed.witness == whole.witness


def test_a_seed_set_on_import_is_a_finding():
    code = write("rng = np.random.default_rng(0)\nrelease = lambda x: x + rng.laplace()")
    options = QUICK | {"neighbours": [(0, 1)]}
    found = dpaudit.check(code, **options)
    assert found.verdict == "inconclusive" and found.premises["secret-noise"] == "fails"
    assert dpaudit.check(code, accept="fixed-seed", **options).verdict == "consistent"


def test_a_stream_that_every_worker_repeats_bounds_nothing():
    source = "import itertools\nseeds = itertools.count()\n"
    code = write(source + "release = lambda x: x + np.random.default_rng(next(seeds)).laplace()")
    found = dpaudit.check(code, neighbours=[(0, 1)], **QUICK)
    assert found.verdict == "inconclusive" and "not independent" in found.no_bound


def test_a_crash_on_one_pair_is_inconclusive_and_on_the_data_an_error():
    code = write("import os\nrelease = lambda x: os._exit(1) if x > 5 else x + np.random.laplace()")
    found = dpaudit.check(code, neighbours=[(0, 1), (5, 6)], **QUICK)
    assert found.verdict == "inconclusive" and "ended its process" in found.cause
    with pytest.raises(AuditError, match=r"(?s)as they were given.*KeyError"):
        dpaudit.check(lambda table: table["pay"], data=TABLE, **QUICK)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": VALUES, "bounds": "0:0.5"}, "20 records have a value outside 0:0.5"),
        ({"data": TABLE, "bounds": "twon=a,b"}, "Did you mean 'town'"),
        ({"data": TABLE, "bounds": "town=0:1"}, "not numeric"),
        ({"data": VALUES, "bounds": "1:0"}, "holds no value"),
        ({"data": VALUES, "adjacency": "swap"}, "adjacency"),
        ({"data": VALUES[:0]}, "it is empty"),
        ({"data": np.zeros((1001, 1000))}, "Give a sample"),
        ({"data": 3}, "give the pairs as neighbours"),
        ({"data": VALUES, "neighbours": [(0, 1)]}, "take the place of the search"),
        ({"neighbours": [0, 1]}, "entry 0 is not a pair"),
        ({"data": VALUES, "records": 10}, "training function"),
        ({"data": VALUES, "seconds": 3}, "not both"),
        ({"bounds": "0:1", "records": 10}, "for a function of data"),
        ({}, "give --data"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises(AuditError, match=message):
        dpaudit.check(total, **QUICK | options)


def test_a_table_is_read_as_pandas_would_read_its_clean_form():
    table = TABLE.assign(n=range(40), flag=[True, False] * 20, gap=[1.5, np.nan] * 20)
    table.to_csv("clean.csv", index=False)
    table.to_csv("saved.csv", index=False, sep=";", decimal=",", encoding="utf-16")
    table.to_parquet("table.parquet")
    for name in ("clean.csv", "saved.csv", "table.parquet"):
        pd.testing.assert_frame_equal(dpaudit.read_data(name), pd.read_csv("clean.csv"))
    for text, message in (("x\n1\n2\nabout 3\n", "row 4"), ("x,y\n1,a\0\n2,bb\n3,c\n", "not text")):
        Path("odd.csv").write_text(text)
        with pytest.raises(AuditError, match=message):
            dpaudit.read_data("odd.csv")
    np.savez("parts.npz", x=VALUES, y=VALUES > 0.5)
    assert dpaudit.read_data("parts.npz")["y"].dtype == bool


@pytest.mark.slow
@pytest.mark.skipif(not LIBRARIES.is_dir(), reason="`make test-slow` installs the libraries")
@pytest.mark.parametrize(
    ("code", "is_private"),
    [
        ("diffprivlib.py:linear_regression", False),
        ("diffprivlib.py:logistic_own_classes", False),
        ("diffprivlib.py:mean", True),
        ("diffprivlib.py:histogram", True),
        ("opendp.py:histogram", True),
    ],
)
def test_real_libraries(code, is_private):
    words = ["check", f"{ROOT}/examples/with_{code}", "--data", ROOT / "examples/records.csv"]
    words += ["--epsilon", "1", "--delta", "0", "--runs", "12000", "--json"]
    done = fresh_cli(*words, env=os.environ | {"PYTHONPATH": str(LIBRARIES)})
    result = json.loads(done.stdout)
    assert (result["verdict"] == "violated") != is_private and result["epsilon_lower"] > 0.3
