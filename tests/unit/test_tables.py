"""Training tables, and the numbers in any file that pandas or NumPy wrote."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dpaudit import AuditError
from dpaudit.mechanisms.strategies import Matrix
from dpaudit.readers import scores
from dpaudit.readers.columns import Format
from dpaudit.readers.examples import read_examples
from dpaudit.tasks import data

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(60, 3)).round(3), RNG.integers(3, size=60)
FRAME = pd.DataFrame(X, columns=["NO", "id", "c"]).assign(label=Y)


def read(frame, label=None, drop=(), **options):
    frame.to_csv("a.csv", **{"index": False} | options)
    return read_examples(Path("a.csv"), label, Format(in_recipe=True), drop)


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("names", [FRAME.columns, [0, 1, 2, "label"], range(4)])
def test_names_change_no_feature(names, index):
    found = read(FRAME.set_axis(names, axis=1), index=index)
    assert np.array_equal(found.inputs, X) and np.array_equal(found.labels, Y)
    assert "60 records" in found.read and "3 classes." in found.read


def test_categories_and_a_class_called_none():
    frame = FRAME.assign(c=np.array(["F", "M"])[Y % 2], label=np.array(["None", "b", "a"])[Y])
    found = read(frame, drop=["NO"])
    assert np.array_equal(found.inputs, np.column_stack([X[:, 1], Y % 2 == 0, Y % 2]))
    assert np.array_equal(found.labels, 2 - Y) and "'c' (2 categories)" in found.read


def test_a_late_accent_in_windows_text_tells_two_classes_apart():
    labels = ["red"] * 9000 + ["ros\u00e9", "ros\u00e8"] * 5
    found = read(pd.DataFrame({"x": 0.125, "label": labels}), encoding="cp1252")
    assert np.bincount(found.labels).tolist() == [9000, 5, 5]


def test_lone_classes_get_a_warning():
    found = read(FRAME.assign(label=[*Y[1:], 41]))
    assert found.warnings == ["The label has only one record in 1 of its classes."]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"c": [f"P{i}" for i in range(60)]}, r"task.drop = \['c'\]"),
        ({"c": [0.5, None] + [1.5] * 58}, r"row 3: .*nothing.*task.drop = \['c'\]"),
        ({"label": X[:, 0]}, "real-valued targets"),
        ({"label": Y + 10 * np.arange(60)}, "60 different values"),
        ({"label": [1, "?"] * 30}, "row 3: "),
    ],
)
def test_a_refusal_names_the_remedy(changes, message):
    with pytest.raises(AuditError, match=message):
        read(FRAME.assign(**changes))


def test_a_table_of_words_with_no_header_keeps_every_row():
    words = pd.DataFrame(np.array(list("abc"))[np.column_stack([Y, Y[::-1]])])
    assert len(read(words, "2", header=False).labels) == 60


def test_a_header_of_numbers_is_asked_about_and_a_row_of_totals_refused():
    with pytest.raises(AuditError, match=r"task\.header"):
        read(FRAME.set_axis([2019, 2020, 2021, "kind"], axis=1))
    assert len(read_examples(Path("a.csv"), None, Format(header=True)).labels) == 60
    with pytest.raises(AuditError, match=r"row 62: .*totals"):
        read(pd.concat([FRAME, FRAME.sum().to_frame("Total").T]), index=True)


def test_real_valued_targets_in_arrays_are_refused():
    np.savez("a.npz", x=X, y=X[:, 0])
    with pytest.raises(AuditError, match="real-valued targets"):
        read_examples(Path("a.npz"), None, Format())


@pytest.mark.parametrize("header", [False, True])
def test_a_strategy_is_the_same_from_text(header):
    counting = np.tril(np.subtract.outer(np.arange(8), np.arange(8)) + 1) + np.tril(
        RNG.random((8, 8)), -1
    ) * (np.arange(8) > 0)
    np.save("a.npy", counting)
    pd.DataFrame(counting).to_csv("a.csv", header=header, index=header)
    assert np.array_equal(Matrix.read("a.csv", 8).entries, Matrix.read("a.npy", 8).entries)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"junk", "not an IDX"),
        (b"\0\0\x08\x03" + b"\xff" * 12, "limit"),
        (b"\0\0\x08\x01\0\0\0\x09ab", "whole"),
    ],
)
def test_a_corrupt_idx_file_is_named(content, message):
    Path("train-images-idx3-ubyte.gz").write_bytes(gzip.compress(content))
    with pytest.raises(AuditError, match=message):
        data.fashion_mnist(".")


def written(rng, frame):
    """Save the frame in a random way, and return the path and the decimals that were kept."""

    def one(*options):
        return options[rng.integers(len(options))]

    way, path = one("csv", "csv", "csv", "json", "savetxt", "parquet", "xlsx"), Path("a.data")
    index = one(False, True)
    if way == "csv":
        separator = one(",", ";", "\t", " ", "|")
        frame.to_csv(
            path,
            sep=separator,
            index=index,
            header=one(True, True, False),
            decimal=one(".", ","),
            quoting=one(0, 1, 2),
            lineterminator=one("\n", "\r\n"),
            encoding=one("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"),
            compression=one(None, None, "gzip"),
        )
    elif way == "json":
        orient = one("columns", "index", "records", "split", "table", "values")
        lines = orient == "records" and index
        frame.to_json(path, orient=orient, lines=lines, indent=0 if lines else one(0, 2))
    elif way == "savetxt":
        header = one("", " ", ",").join(map(str, frame.columns)) * one(0, 1)
        np.savetxt(path, frame.astype(float), delimiter=one(" ", ",", "\t"), header=header)
    elif way == "parquet":
        frame.rename(columns=str).to_parquet(path, index=index)
    else:
        frame.to_excel(path := Path("a.xlsx"), index=index)
    return path, way in ("json", "xlsx")


def test_whatever_pandas_or_numpy_writes_reads_back_or_is_refused():
    rng, refused = np.random.default_rng(0), 0
    for _ in range(300):
        size = rng.choice([8, 40])
        member = rng.permutation(np.arange(size) % 2).astype(rng.choice([int, bool, float]))
        values = (rng.normal(size=size) * 10.0 ** rng.integers(-3, 5)).round(rng.choice([4, 30]))
        frame = pd.DataFrame({"score": values, "member": member}).iloc[:, :: rng.choice([1, -1])]
        frame = frame.set_axis(range(2), axis=1) if rng.random() < 0.2 else frame
        path, rounds = written(rng, frame.set_axis(rng.permutation(size)) if size > 8 else frame)
        try:
            found = scores.read_one(path, scores.ScoreOptions())
        except AuditError as error:
            assert "--" in str(error), path.read_bytes()[:200]  # It names the flag that settles it.
            refused += 1
            continue
        tolerance = 1e-9 if rounds else 0  # These writers drop digits themselves.
        assert len(found.values) == size, path.read_bytes()[:200]
        assert np.allclose(found.values, values, rtol=tolerance, atol=tolerance)
        assert np.array_equal(found.member, member == 1)
    assert refused < 60
