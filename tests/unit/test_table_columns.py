"""Which column of training data is the label, what the others become, and matching across files."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dpaudit import AuditError
from dpaudit.readers.columns import Format
from dpaudit.readers.examples import read_examples, read_together

RNG = np.random.default_rng(0)
ROWS = 200
REAL, OTHER = RNG.normal(size=(2, ROWS)).round(3)
TWO, THREE, AGE = RNG.integers(2, size=ROWS), RNG.integers(3, size=ROWS), RNG.integers(18, 90, ROWS)
WHOLE = RNG.integers(1, 900, ROWS)
DAYS = pd.to_datetime(19_000 + WHOLE, unit="D")
PATIENTS = pd.DataFrame({"age": AGE, "bmi": REAL, "label": TWO})


def read(columns, label=None, drop=(), header=True, **form):
    pd.DataFrame(columns).to_csv("a.csv", index=False, header=header)
    return read_examples(Path("a.csv"), label, Format(in_recipe=True, **form), drop)


@pytest.mark.parametrize(
    ("columns", "label"),
    [
        ({"age": AGE, "class": THREE, "survived": TWO}, "survived"),
        ({"diagnosis": TWO, "bmi": REAL, "age": AGE}, "diagnosis"),
        ({"x": REAL, "y": THREE, "hit": TWO}, "hit"),
        ({"target": THREE, "outcome": TWO}, "outcome"),
        ({"label": TWO, "class": THREE}, "label"),
        ({"sick": TWO, "ward": np.array(list("abc"))[THREE], "bmi": REAL}, "sick"),
    ],
)
def test_a_doubtful_label_gets_a_question_whose_key_works(columns, label):
    with pytest.raises(AuditError, match=rf"'{label}'.*task\.label"):
        read(columns)
    assert np.array_equal(read(columns, label).labels, TWO)


@pytest.mark.parametrize(
    "columns",
    [
        {"label": TWO, "ward": THREE},
        {"age": AGE, "class": TWO, "bmi": REAL},
        {"x1": THREE, "y": TWO},
        {"sick": TWO, "site": 1, "bmi": REAL},
        {"row": np.arange(ROWS), "sick": TWO, "bmi": REAL},
    ],
)
def test_a_label_that_nothing_rivals_is_taken(columns):
    assert np.array_equal(read(columns).labels, TWO)


@pytest.mark.parametrize("name", ["a.npy", "a.txt"])
def test_without_names_only_a_lone_column_of_classes_is_taken(name):
    def matrix(*columns, label=None):
        (np.save if name == "a.npy" else np.savetxt)(name, np.column_stack(columns))
        return read_examples(Path(name), label, Format(in_recipe=True))

    assert np.array_equal(matrix(TWO, REAL, OTHER).labels, TWO)
    with pytest.raises(AuditError, match=r"task\.label"):
        matrix(TWO, REAL, THREE)
    assert np.array_equal(matrix(TWO, REAL, THREE, label="1").inputs, np.c_[REAL, THREE])


def test_a_label_among_arrays_or_with_a_shared_name_can_be_named():
    np.savez("a.npz", x=REAL, sick=TWO, ward=THREE)
    with pytest.raises(AuditError, match=r"'sick', 'ward'.*--label"):
        read_examples(Path("a.npz"), None, Format())
    assert np.array_equal(read_examples(Path("a.npz"), "sick", Format()).labels, TWO)
    twice = pd.DataFrame({0: REAL, 1: THREE, 2: TWO}).set_axis(["a", "label", "label"], axis=1)
    with pytest.raises(AuditError, match=r"2 \('label'\), 3 \('label'\)"):
        read(twice)
    assert np.array_equal(read(twice, "3").labels, TWO)


def spelled(pattern, values=WHOLE):
    return [pattern.format(value) for value in values]


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(
    ("texts", "values"),
    [
        (spelled("{}%"), WHOLE / 100),
        (spelled("{},5 %"), (WHOLE + 0.5) / 100),
        (spelled("${}"), WHOLE),
        (spelled("-${:,.2f}", WHOLE * 100), WHOLE * -100),
        (spelled("(£{})"), -WHOLE),
        (spelled("{}.000,50 €"), WHOLE * 1000 + 0.5),
        (spelled("EUR {}"), WHOLE),
        (spelled("R$ {}"), WHOLE),
        (spelled("{} kg"), WHOLE),
        (spelled("{}m2"), WHOLE),
        (spelled("{:,}", WHOLE * 10_000), WHOLE * 10_000),
        ([f"{n} year{'s' * (n > 1)}" for n in range(1, ROWS + 1)], np.arange(1, ROWS + 1)),
        (spelled("{:%Y-%m-%d}", DAYS), 19_000 + WHOLE),
        (spelled("{:%Y-%m-%dT14:00:00+02:00}", DAYS), 19_000.5 + WHOLE),
        (spelled("{:%d.%m.%Y}", DAYS), 19_000 + WHOLE),
        (spelled("{:%m/%d/%Y 6:00 PM}", DAYS), 19_000.75 + WHOLE),
        (spelled("{:%B %d, %Y}", DAYS), 19_000 + WHOLE),
        (spelled("{:%d-%b-%Y}", DAYS), 19_000 + WHOLE),
        (spelled("{:%Y/%m/%d}", DAYS), 19_000 + WHOLE),
        (spelled("{} t", 1000 + WHOLE), 1000 + WHOLE),
        ([f"{n // 60}:{n % 60:02}" for n in WHOLE], 60 * WHOLE),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_amounts_dates_and_times_are_numbers(texts, values, header):
    found = read({"a": texts, "b": REAL, "label": TWO}, "3", header=header)
    np.testing.assert_allclose(found.inputs, np.c_[values, REAL])


@pytest.mark.parametrize(
    "texts",
    [
        [f"{AGE[i]}{'$€'[i % 2]}" for i in range(ROWS)],
        [*spelled("{}%", AGE[1:]), "0.5"],
        [*spelled("${}", AGE[1:]), "free"],
        [*spelled("${}", AGE[1:]), ""],
        [f"{n % 12 + 1}/{n % 7 + 1}/2024" for n in WHOLE],
        spelled("{:%d/%m/%y}", DAYS[AGE]),
        spelled("{:%b-%y}", DAYS),
        [*spelled("{:%d/%m/%Y}", DAYS[1:]), "12/31/2024"],
        spelled("{}/80", AGE),
        spelled("${},000", AGE),
    ],
    ids=lambda texts: texts[-1],
)
def test_a_column_with_no_one_meaning_is_named(texts):
    columns = {"odd": texts, "b": REAL, "label": TWO}
    with pytest.raises(AuditError, match="column 'odd'"):
        read(columns)
    assert np.array_equal(read(columns, drop=["odd"]).inputs[:, 0], REAL)


@pytest.mark.parametrize("pattern", ["${},000", "{},000"])
def test_the_decimal_mark_settles_thousands(pattern):
    columns = {"pay": spelled(pattern, AGE), "label": TWO}
    with pytest.raises(AuditError, match=r"column 'pay'.*task\.decimal"):
        read(columns)
    assert np.array_equal(read(columns, decimal=".").inputs[:, 0], 1000 * AGE)


def test_a_word_before_hundreds_of_numbers_is_no_code():
    with pytest.raises(AuditError, match="column 'price' seems to hold amounts"):
        read({"price": spelled("about {}", np.arange(600) % 200), "label": np.arange(600) % 2})


def test_a_space_that_does_not_break_makes_no_other_category():
    wards = np.array(["east side", "east\u00a0side", "market 2024"])[THREE]
    assert np.array_equal(read({"ward": wards, "label": TWO}).inputs, np.c_[THREE < 2, THREE == 2])


def test_a_price_before_a_comma_is_no_decimal():
    assert np.array_equal(read({"price": spelled("USD {}"), "label": TWO}).inputs[:, 0], WHOLE)


def test_bands_and_codes_stay_categories():
    bands, places = np.array([["18-25", "26-40", "41+"], ["1st", "2nd", "3rd"]])[:, THREE]
    found = read({"a": bands, "b": places, "c": spelled("B{}", AGE), "label": TWO})
    assert found.inputs.shape[1] == 6 + len(set(AGE))


def together(*frames, label=None, drop=(), **form):
    paths = [Path(f"{i}.csv") for i in range(len(frames))]
    for path, frame in zip(paths, frames, strict=True):
        frame.to_csv(path, index=False, header=isinstance(frame.columns[0], str))
    return read_together(paths, label, Format(**form), drop)


@pytest.mark.parametrize(
    ("other", "options"),
    [
        (PATIENTS[["label", "bmi", "age"]], {}),
        (PATIENTS[["label", "bmi", "age"]], {"label": "3"}),
        (PATIENTS[["bmi", "age", "label"]].rename(columns=str.upper), {}),
        (PATIENTS.reset_index(names="Unnamed: 0"), {}),
        (PATIENTS.assign(note="text"), {"drop": ["note"]}),
    ],
)
def test_columns_are_matched_by_name(other, options):
    found = together(PATIENTS, other, PATIENTS.iloc[:, ::-1], **options)
    assert len(found) == 3
    for one in found:
        assert np.array_equal(one.inputs, np.c_[AGE, REAL]) and np.array_equal(one.labels, TWO)


def test_a_column_that_numbers_one_files_rows_is_left_out_of_all():
    found = together(*(PATIENTS.assign(id=np.arange(ROWS) + start) for start in (ROWS, 0)))
    assert [one.inputs.shape[1] for one in found] == [2, 2]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (PATIENTS.rename(columns={"bmi": "bp"}), "only 0.csv has 'bmi', and only 1.csv has 'bp'"),
        (PATIENTS[["age", "bmi", "bmi", "label"]], "more than one column called 'bmi'"),
        (PATIENTS.set_axis(range(3), axis=1), "0.csv names its columns and 1.csv does not"),
        (PATIENTS.assign(age=spelled("{}%", AGE)), "column 'age'.*--drop age"),
        (PATIENTS.assign(label=REAL), "--label"),
    ],
)
def test_files_that_do_not_match_are_refused(other, message):
    with pytest.raises(AuditError, match=message) as caught:
        together(PATIENTS, other)
    assert "task." not in str(caught.value)


def test_arrays_do_not_match_named_columns():
    PATIENTS.to_csv("a.csv")
    np.savez("b.npz", x=np.c_[AGE, REAL], y=TWO)
    with pytest.raises(AuditError, match=r"b\.npz does not"):
        read_together([Path("a.csv"), Path("b.npz")], None, Format())


def test_a_sheet_is_named_or_numbered():
    with pd.ExcelWriter("a.xlsx") as book:
        PATIENTS[:50].to_excel(book, sheet_name="Pilot", index=False)
        PATIENTS.to_excel(book, sheet_name="Main study", index=False)

    def rows(sheet, name="a.xlsx"):
        return len(read_examples(Path(name), None, Format(sheet=sheet, in_recipe=True)).labels)

    assert [rows("main study"), rows("Pilot"), rows("2")] == [ROWS, 50, ROWS]
    with pytest.raises(AuditError, match=r"'Pilot', 'Main study'.*task\.sheet"):
        rows(None)
    with pytest.raises(AuditError, match="Did you mean 'Pilot'"):
        rows("Pilots")
    PATIENTS.to_csv("a.csv")
    with pytest.raises(AuditError, match=r"task\.sheet: only an xlsx"):
        rows("Pilot", "a.csv")
