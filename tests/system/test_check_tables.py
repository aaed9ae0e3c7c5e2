"""Uses of a script's whole table, which no batch shows."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import cli
from routes import BY_HAND, SCRIPTS, check_script

from dpaudit.tracing.ledger import RunSpec
from dpaudit.tracing.watch import columns, memory, whole_tables
from dpaudit.tracing.watch.state import WatchState


@pytest.fixture
def rows():
    """It writes them too, with some gaps in the tables."""
    np.save("rows.npy", rows := np.random.default_rng(0).normal(size=(600, 12)).astype(np.float32))
    frame = pd.DataFrame(rows).add_prefix("x").assign(x5=lambda one: one.x5.mask(one.x6 > 1))
    frame.to_parquet("rows.parquet")
    frame.to_csv("rows.csv.gz", index=False)
    return rows


@pytest.mark.slow_except("logged", "by-hand", "[start")
@pytest.mark.parametrize(
    "use", ["logged", "by-hand", "autograd", "closed-form", "early-stop", "elementwise", "start"]
)
def test_the_whole_table_may_not_reach_the_weights_outside_a_module(use):
    result = check_script("whole_table", use, **BY_HAND)
    assert result.verdict == ("consistent" if use == "logged" else "inconclusive"), result.cause
    assert (result.premises["other-updates"] == "holds") == (use == "logged")


@pytest.mark.slow_except("file-start")
@pytest.mark.parametrize(
    ("use", "cause"),
    [
        ("file", ""),
        ("file-start", "Other records in rows.npy"),
        ("file-stop", "A choice on"),
        ("parquet-logged", ""),
        ("parquet", "rows.parquet change weights.pt"),
        ("parquet-threshold", "rows.parquet change weights.pt"),
        ("gzip", "rows.csv.gz change weights.pt"),
    ],
)
def test_nor_may_it_from_their_file_past_a_filter(rows, use, cause):
    result = check_script("whole_table", use, **BY_HAND)
    assert result.verdict == ("inconclusive" if cause else "consistent")
    assert cause in (result.cause or "") and "not marked" not in str(result.warnings)


@pytest.mark.slow
@pytest.mark.parametrize("use", ["parquet-threshold", "parquet-threshold-logged"])
def test_a_filter_does_not_hide_a_statistic_of_marked_data(rows, use):
    result = check_script("whole_table", use, data="rows.parquet", **BY_HAND)
    assert (result.premises["other-updates"] == "holds") == ("logged" in use)
    assert ("before the records are filtered" in (result.cause or "")) != ("logged" in use)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("use", "data", "cause"),
    [
        ("trim-fixed", "rows.parquet", ""),
        ("trim-quantile", "rows.parquet", "depends on the other records"),
        ("trim-z-score", "rows.parquet", "depends on the other records"),
        ("trim-quartiles", "rows.parquet", "records"),
        ("trim-after-maximum", "rows.parquet", "Other last digits"),
        ("trim-then-maximum", "rows.parquet", "Other last digits"),
        ("trim-near-maximum", "rows.parquet", "limit comes from them"),
        ("trim-rare", "rows.parquet", "depends on the other records"),
        ("trim-after-maximum", None, "Other records in rows.parquet"),
    ],
)
def test_outliers_may_be_removed_only_by_fixed_limits(rows, use, data, cause):
    groups = np.arange(600) // 115  # The last has 25 records.
    pd.read_parquet("rows.parquet").assign(x3=groups).to_parquet("rows.parquet")
    result = check_script("whole_table", use, data=data, **BY_HAND)
    assert result.verdict == ("inconclusive" if cause else "consistent"), result.cause
    assert cause in (result.cause or "")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_indicators_of_the_categories_that_a_filter_leaves_are_not_accused(rows, seed):
    pd.read_parquet("rows.parquet").assign(x3=np.arange(600) // 25).to_parquet("rows.parquet")
    result = check_script(
        "whole_table", "trim-indicators", data="rows.parquet", seed=seed, **BY_HAND
    )
    assert result.verdict != "violated", result.cause


def test_a_range_is_narrowed_in_a_matrix_and_in_text_but_not_in_labels(rows):
    inner, changed = columns.narrowed(rows)
    ends = np.sort(rows, 0)[[1, -2]]
    assert np.array_equal([inner.min(0), inner.max(0)], ends)
    assert {*changed} == {*rows.argmin(0), *rows.argmax(0)}
    ages = [str(age) for age in range(5, 105)]
    assert columns.narrowed(ages)[0] == ["6", *ages[1:-1], "103"]
    assert not len(columns.narrowed(np.arange(600) % 10)[1])


@pytest.mark.parametrize("written", ["%Y-%m-%d", "%d.%m.%Y %H:%M", None])
def test_a_date_moves_far_past_the_others(written):
    days = pd.Series(pd.date_range("2020-02-28", periods=9))
    moved = columns.postdated(list(days.dt.strftime(written)) if written else days, np.array([1]))
    years = pd.to_datetime(pd.Series(moved), format=written).dt.year
    assert list(years) == [2020, 2048, *[2020] * 7]


def test_measurements_with_one_decimal_are_no_categories():
    tenths = np.arange(6000) % 200 / 10
    assert columns.classes_of(tenths) is None and columns.classes_of([*map(str, tenths)]) is None
    assert columns.classes_of(10 * tenths.round()).max() == 20
    assert columns.classes_of(np.arange(600) % 10 / 2).max() == 9


@pytest.mark.slow
def test_the_earliest_date_is_a_statistic(rows):
    days = pd.date_range("2020-01-01", periods=100).repeat(6).strftime("%Y-%m-%d")
    pd.DataFrame(rows[:, 1:]).add_prefix("x").assign(day=days).to_csv("days.csv", index=False)
    result = check_script("whole_table", "dates", data="days.csv", **BY_HAND)
    assert result.verdict == "violated" and result.premises["preprocessing"] == "fails", (
        result.cause
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("use", "data", "cause"),
    [
        ("ages-fixed", "ages.csv", ""),
        ("ages-scaled", "ages.csv", "largest number changes most"),
        ("ages-start", "ages.csv", "largest number changes the"),
        ("ages-youngest", "ages.csv", "largest number changes the"),
        ("ages-start", None, "Other records in ages.csv"),
    ],
)
def test_the_largest_age_is_a_statistic(rows, use, data, cause):
    frame = pd.DataFrame(rows[:, 1:]).add_prefix("x").assign(age=20 + np.arange(600) % 60)
    frame.to_csv("ages.csv", index=False)
    result = check_script("whole_table", use, data=data, **BY_HAND)
    assert result.verdict == ("inconclusive" if cause else "consistent"), result.cause
    assert cause in (result.cause or "")


@pytest.mark.slow
def test_a_cache_is_made_again_where_nothing_is_marked(rows):
    np.save("start.npy", rows.mean(0))
    result = check_script("whole_table", "file-cache", release=["weights.pt"], **BY_HAND)
    assert result.verdict == "inconclusive" and "makes start.npy" in str(result.warnings)


@pytest.mark.slow_except("file-cache-violated")
@pytest.mark.parametrize(
    ("use", "verdict"), [("file-cache", "violated"), ("file-cache-public", "consistent")]
)
def test_what_an_earlier_run_cached_is_made_again(rows, use, verdict):
    np.save("start.npy", rows.mean(0))
    result = check_script("whole_table", use, data="rows.npy", release=["weights.pt"], **BY_HAND)
    assert result.verdict == verdict, result.cause
    assert "makes start.npy" in str(result.warnings)
    assert (np.load("start.npy") == rows.mean(0)).all()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"data": "rows.npy"}, {"release": ["."]}])
def test_a_file_of_the_records_is_a_finding_unless_it_is_published(rows, options):
    result = check_script("whole_table", "file-kept", **options, **BY_HAND)
    assert (result.verdict == "consistent") == ("release" not in options), result.cause
    assert "processed.pt" in (result.cause or str(result.findings))


@pytest.mark.slow
@pytest.mark.parametrize(
    "use",
    [
        "model.bias.data[1] = float(np.log(labels.mean()))",
        "model.weight.data[1] = torch.tensor(frame.mean().to_numpy())",
        "print(frame.describe(), np.bincount(labels))",
    ],
    ids=["prior", "start", "logged"],
)
def test_nor_may_pandas_put_it_in_a_module(use):
    Path("script.py").write_text((SCRIPTS / "from_frames.py").read_text().replace("# USE", use))
    result = check_script(Path("script").resolve(), **BY_HAND)
    assert result.verdict == ("consistent" if "print" in use else "inconclusive"), result.cause


@pytest.mark.slow
@pytest.mark.parametrize(
    ("container", "use", "data", "verdict"),
    [
        ("data-set", "nothing", "rows.npz", "consistent"),
        ("mixed", "nothing", "rows.npz", "consistent"),
        ("list", "shuffled", "rows.npz", "consistent"),
        ("list", "prior", None, "inconclusive"),
        ("data-set", "start", None, "inconclusive"),
        ("list", "quantile", "rows.npz", "inconclusive"),
        ("tensor", "class-weight", "rows.npz", "violated"),
    ],
)
def test_records_that_are_fetched_one_by_one_are_read_too(rows, container, use, data, verdict):
    np.savez(
        "rows.npz", rows=np.column_stack([rows, rows[:, 0] > 1]).astype("f"), train=np.arange(550)
    )
    shutil.copy("rows.npz", "rows.bin")  # Its records cannot be replaced.
    result = check_script("one_by_one", f"{container} {use}", data=data, **BY_HAND)
    assert result.verdict == verdict, result.cause
    assert ("clipping at quantiles" in (result.cause or "")) == (use == "quantile")
    assert "duplicates" not in str(result.findings)


@pytest.mark.slow
def test_a_cache_may_be_a_folder(rows):
    (cache := Path("cache")).mkdir()
    np.save(cache / "start.npy", rows.mean(0))
    use = f"""import os
if not os.path.isdir({str(cache)!r}):
    os.mkdir({str(cache)!r})
    np.save({str(cache / "start.npy")!r}, frame.mean().to_numpy())
model.weight.data[1] = torch.tensor(np.load({str(cache / "start.npy")!r}))"""
    Path("script.py").write_text((SCRIPTS / "from_frames.py").read_text().replace("# USE", use))
    result = check_script(Path("script").resolve(), **BY_HAND)
    assert result.verdict == "inconclusive" and "makes cache" in str(result.warnings)
    assert (np.load(cache / "start.npy") == rows.mean(0)).all()


def test_a_text_becomes_longer_than_any_other():
    records = [{"text": "a b " * size, "label": "no"} for size in (1, 50, 50)]
    first, *others = columns.lengthened(records, np.array([0]))
    assert len(first["text"].split()) > 100 and first["label"] == "no" and others == records[1:]


@pytest.mark.parametrize("most", [100, 10_000])
def test_an_array_that_is_too_large_to_change_is_not_taken_for_changed(rows, most, monkeypatch):
    monkeypatch.setattr(whole_tables, "_MOST_ENTRIES", most)
    state = WatchState(RunSpec(Path(), (), Path(), other_tables={600: {b"its old rows"}}))
    whole_tables.WholeTables(state).sampled(memory.shadow(rows))
    assert state.ledger.has_unchanged_array == (most < rows.size)


def test_two_data_files_are_refused():
    done = cli("check", "train.py", "--data", "x.npy", "--data", "y.npy")
    assert done.returncode == 2 and "one file" in done.stderr
