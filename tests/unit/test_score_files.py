"""Files as people save them give the same result as a clean one, or a message naming the cause."""

import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dpaudit
from dpaudit import AuditError
from dpaudit.readers import scores as reader

RNG = np.random.default_rng(0)
MEMBER = RNG.random(120) < 0.5
SCORES = (RNG.normal(size=120) + 2 * MEMBER).round(4)


def table(header, row, words=("0", "1"), comma=False, between="\n"):
    number = (lambda s: str(s).replace(".", ",")) if comma else str
    rows = [
        row.format(i=i, s=number(s), loss=number(-s), m=words[int(m)])
        for i, (s, m) in enumerate(zip(SCORES, MEMBER, strict=True))
    ]
    return between.join([*[header] * bool(header), *rows]) + "\n"


def assert_same(file, **options):
    result = dpaudit.estimate(file=file, **options)
    assert sorted(zip(result.scores, result.member, strict=True)) == sorted(
        zip(SCORES, MEMBER, strict=True)
    )


CLEAN = table("score,member", "{s},{m}")
FILES = {
    "clean": CLEAN,
    "semicolons, decimal commas, a mark": "\ufeff"
    + table("Score;Member", "{s};{m}", ("FALSE", "TRUE"), True),
    "title and index": "Audit of a model\n\n" + table(",challenge_bit,score", "{i},{m},{s}"),
    "losses": table("run\tloss\tmembership", "{i}\t{loss}\t{m}", ("out", "in")),
    "json lines": table("", '{{"score": {s}, "is_member": {m}}}', ("false", "true")),
    "a json list": json.dumps(
        [{"score": s, "member": bool(m)} for s, m in zip(SCORES, MEMBER, strict=True)], indent=1
    ),
    "utf-16": table("SCORE\tMEMBER", "{s}\t{m}", between="\r\n").encode("utf-16"),
    "utf-16 unmarked": CLEAN.encode("utf-16-le"),
    "windows text": ("R\u00e9sultats, 2026\n" + CLEAN).encode("cp1252"),
    "blank rows": table("score;member", "{s};{m}", between="\n\n;\n  \n"),
    "old line ends": CLEAN.replace("\n", "\r"),
    "no header": table("", "{m},{s}"),
    "spaces": table("score   member", " {s}   {m}", ("non-member", "Member")),
    "quoted commas": table("score,member", '"{s}",{m}', comma=True),
    "trailing separators": table("score|member|", "{s}|{m}|", ("no", "yes")),
    "R's row names": table('"score" "member"', '"{i}" {s} {m}'),
    "a header again": CLEAN.replace(f"\n{SCORES[60]},", f"\nscore,member\n{SCORES[60]},"),
    "a class beside the membership": table("label,is_train,score", "{i},{m},{s}").replace(
        "\n0,", "\n1,"
    ),
    "a name that sounds like the other world": table("is_member,negative_loss", "{m},{s}"),
    "a lone accent": table("score,member,note", "{s},{m},\u00e0"),
    "a bar in a column of text": table("tags,score,member", "a|b,{s},{m}"),
    "a header that is also a value": table("score,train", "{s},{m}", ("test", "train")),
    "numpy's header": table("# score member", "{s},{m}"),
    "other columns": table("id,label,attack_score,is_member", "a{i},{i},{s},{m}"),
}


@pytest.mark.parametrize("name", FILES)
def test_text_files(name):
    content = FILES[name]
    Path("scores.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert_same("scores.txt")


def test_other_tools_files():
    inside, outside = SCORES[MEMBER], SCORES[~MEMBER]
    np.savez("meter.npz", scores=SCORES, memberships=MEMBER, auc=0.9, fpr=np.zeros(7))
    np.savez("tensorflow.npz", loss_test=-outside, loss_train=-inside)
    np.save("table.npy", np.column_stack([SCORES, MEMBER]))
    Path("a.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    pairs = [
        f"{a},{b}" for a, b in zip([*inside, *[""] * 99], [*outside, *[""] * 99], strict=False)
    ]
    Path("columns.csv").write_text("\n".join(["members,non-members", *pairs]))
    for name in ("meter.npz", "tensorflow.npz", "table.npy", "a.csv.gz", "columns.csv"):
        assert_same(name)
    np.save("scores.npy", np.column_stack([SCORES, SCORES]))
    np.save("keep.npy", MEMBER)
    np.savetxt("prediction.csv", SCORES[None], delimiter=",")
    np.savetxt("solution.csv", MEMBER, fmt="%d")
    np.save("in.npy", inside)
    Path("out.csv").write_text("\n".join(map(str, outside)).replace(".", ","))
    for files in (
        ["keep.npy", "scores.npy"],
        ["prediction.csv", "solution.csv"],
        ["out.csv", "in.npy"],
    ):
        assert_same(files)


def test_flags_settle_what_a_file_cannot():
    Path("a.csv").write_text(table("a,b,group", "{loss},{i}.5,{m}", ("control", "Treated")))
    with pytest.raises(AuditError, match="--member-column"):
        dpaudit.estimate(file="a.csv")
    assert_same(
        "a.csv", score_column="A", member_column="3", member_label="treated", direction="lower"
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("nan,1", "row 2: .*'nan'"),
        (",1", "row 2: .*nothing"),
        ("oops,1", "row 2: .*'oops'"),
        ("0.5,maybe", "row 2: .*'maybe'"),
        ("0.5,2", "row 2: "),
        ("0,5,1", "row 2: more cells"),
        ("0.5", "row 2: "),
    ],
)
def test_no_bad_row_is_dropped(line, message):
    Path("a.csv").write_text(CLEAN.replace("\n", f"\n{line}\n", 1))
    with pytest.raises(AuditError, match=message):
        dpaudit.estimate(file="a.csv")


def test_an_ambiguous_comma_is_not_guessed():
    Path("a.tsv").write_text("score\tmember\n1,234\t1\n2,500\t0\n")
    with pytest.raises(AuditError, match="--decimal"):
        dpaudit.estimate(file="a.tsv")
    assert list(dpaudit.estimate(file="a.tsv", decimal=",").scores) == [1.234, 2.5]


def test_the_size_limit(monkeypatch):
    monkeypatch.setattr(reader, "MOST_SCORES", 100)
    Path("a.csv").write_text(CLEAN)
    np.save("a.npy", SCORES)
    for name in ("a.csv", "a.npy"):
        with pytest.raises(AuditError, match="limit of 100"):
            dpaudit.estimate(file=name)


@pytest.mark.parametrize("header", ["score,member\n", ""])
def test_a_first_row_without_its_score_is_not_taken_for_a_header(header):
    Path("gap.csv").write_text(header + ",0\n" + "".join(f"{i}.5,{i % 2}\n" for i in range(40)))
    with pytest.raises(AuditError, match=f"row {1 + bool(header)}"):
        dpaudit.estimate(file="gap.csv")


@pytest.mark.parametrize(
    ("header", "row", "flag"),
    [
        ("member,final_loss,lira", "{m},{loss},{s}", "--score-column"),
        ("member,prediction,mia", "{m},7,{s}", "--score-column"),
        ("index,member", "{i},{m}", "--score-column"),
        ("id,member", "9{i}3,{m}", "--score-column"),
        ("label,correct,score", "{m},{m},{s}", "--member-column"),
        ("is_train,member,score", "{m},{m},{s}", "--member-column"),
        ("score,in_top_half,truth", "{s},{m},{m}", "--member-column"),
        ("is_test,score", "{m},{s}", "--member-column"),
        ("class,loss", "{m},{loss}", "--member-column"),
        ("epoch,train_loss,val_loss", "{i},{s},{loss}", "--in-column"),
        ("0,1", "{s},{m}", "--header"),
    ],
)
def test_two_readings_or_none_get_a_question(header, row, flag):
    Path("a.csv").write_text(table(header, row))
    with pytest.raises(AuditError, match=flag):
        dpaudit.estimate(file="a.csv")


def test_what_was_read_is_said():
    Path("a.csv").write_text(table("label,split,loss", "0,{m},{loss}", ("test", "train")))
    shown = " ".join(str(dpaudit.estimate(file="a.csv")).split())
    assert f"Read 120 scores, of {MEMBER.sum()} members" in shown and "scores lower" in shown
    assert "the score is 'loss' and the membership 'split'" in shown


def test_each_world_may_have_several_files_and_its_own_length():
    inside, outside = SCORES[MEMBER], SCORES[~MEMBER]
    for name, values in {"a.csv": inside[:9], "b.csv": inside[9:], "c.csv": outside}.items():
        pd.Series(values).to_csv(name, index=False)
    assert_same(None, members=["a.csv", "b.csv"], non_members="c.csv", header=True)
    with pytest.raises(AuditError, match="named twice"):
        dpaudit.estimate(["a.csv", "a.csv"], "c.csv", header=True)
    worlds = {"non_members": outside.tolist(), "members": inside.tolist(), "auc": 0.9}
    Path("a.json").write_text(json.dumps(worlds))
    assert_same("a.json")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\x89HDF\r\n", "HDF5"),
        (b"BZh91AY", "bzip2"),
        (b"PAR1 and no more", "damaged"),
        (b"[" * 100_000, "nested too deeply"),
        (bytes(range(256)), "not text"),
        (gzip.compress(b"1" * (70 << 20), 1), "bytes in one line"),
        (b"1," * 200_000 + b"\n1\n", "columns"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refused_file_is_named(content, message):
    Path("a").write_bytes(content)
    with pytest.raises(AuditError, match=message):
        dpaudit.estimate(file="a")


def test_the_limit_is_on_all_of_a_files_arrays(monkeypatch):
    monkeypatch.setattr(reader, "MOST_SCORES", 200)
    np.savez("a.npz", *[SCORES] * 20)
    with pytest.raises(AuditError, match="limit of 600 numbers"):
        dpaudit.estimate(file="a.npz")


def test_memberships_as_words_with_no_header_keep_their_first_row():
    np.savetxt("scores.txt", SCORES)
    Path("coins.txt").write_text(table("", "{m}", ("out", "in")))
    assert_same("scores.txt", memberships="coins.txt")


def test_one_split_in_every_run_is_refused():
    rows = {"score": SCORES, "member": np.arange(120) % 2, "run": np.arange(120) // 40}
    pd.DataFrame(rows).to_csv("a.csv")
    with pytest.raises(AuditError, match="same memberships"):
        dpaudit.estimate(file="a.csv")


@pytest.mark.parametrize(
    ("words", "label"),
    [
        (("validation", "train"), None),
        (("B", "A"), "a"),
        (("2", "1"), "1"),
        (("x", "train"), "train"),
    ],
)
def test_a_class_is_not_taken_beside_a_column_that_could_be_the_membership(words, label):
    sets, classes = np.array(words)[MEMBER * 1], np.arange(120) % 2
    pd.DataFrame({"set": sets, "label": classes, "score": SCORES}).to_csv("a.csv", index=False)
    with pytest.raises(AuditError, match=r"'set', 'label'.*--member-column"):
        dpaudit.estimate(file="a.csv")
    if label:
        with pytest.raises(AuditError, match="--member-label"):
            dpaudit.estimate(file="a.csv", member_column="set")
    assert_same("a.csv", member_column="set", member_label=label)


def save_worlds(names, sign=1):
    worlds = pd.Series(sign * SCORES[MEMBER]), pd.Series(sign * SCORES[~MEMBER])
    pd.DataFrame(dict(zip(names, worlds, strict=True))).iloc[:, ::-1].to_csv("a.csv", index=False)


@pytest.mark.parametrize(
    ("names", "sign"),
    [
        (("with_canary", "without_canary"), 1),
        (("Score with target", "Score without target"), 1),
        (("val_in", "val_out"), 1),
        (("train_loss", "val_loss"), -1),
        (("loss/train", "loss/eval"), -1),
    ],
)
def test_two_worlds_are_told_by_their_names(names, sign):
    save_worlds(names, sign)
    assert_same("a.csv")


@pytest.mark.parametrize("names", [("D", "D'"), ("with_dp", "without_dp"), ("val", "test")])
def test_two_worlds_under_other_names_get_a_question_whose_flags_work(names):
    save_worlds(names)
    with pytest.raises(AuditError, match="--in-column and --out-column"):
        dpaudit.estimate(file="a.csv")
    assert_same("a.csv", in_column=names[0], out_column=names[1])
    with pytest.raises(AuditError, match="give both"):
        dpaudit.estimate(file="a.csv", in_column=names[0])


INSIDE, OUTSIDE = SCORES[MEMBER].tolist(), SCORES[~MEMBER].tolist()
RECORDS = [{"score": s, "member": bool(m)} for s, m in zip(SCORES, MEMBER, strict=True)]
NESTED = {
    "beside a curve": {
        "name": "loss",
        "predictions": {"member": [-s for s in INSIDE], "nonmember": [-s for s in OUTSIDE]},
        "metrics": {"auc": 0.9, "fpr": [0, 0.1, 1], "tpr": [0, 0.9, 1]},
    },
    "worlds first": {"name": "loss attack", "out": {"scores": OUTSIDE}, "in": {"scores": INSIDE}},
    "under a world's name": {"test_run": {"members": INSIDE, "non_members": OUTSIDE}},
    "records by world": {
        world: [{"id": 7 * i, "label": i % 2, "score": s} for i, s in enumerate(values)]
        for world, values in (("train", INSIDE), ("test", OUTSIDE))
    },
    "wrapped records": {"config": {"layers": [8, 4], "seed": 1}, "results": {"rows": RECORDS}},
    "nested records": [
        {"attack": {"score": r["score"]}, "is": {"member": r["member"]}} for r in RECORDS
    ],
    "wrapped columns": [{"result": {"score": SCORES.tolist(), "member": MEMBER.tolist()}}],
    "a wrapped frame": {"seed": 1, "table": pd.DataFrame(RECORDS).to_dict()},
    "a wrapped matrix": {"rows": np.c_[SCORES, MEMBER].tolist()},
}


@pytest.mark.parametrize("name", NESTED)
def test_nested_json(name):
    Path("a.json").write_text(json.dumps(NESTED[name]))
    assert_same("a.json")


def test_one_of_several_nested_attacks_is_named_by_its_path():
    attacks = {"lira": {"in": INSIDE, "out": OUTSIDE}, "rmia": {"in": OUTSIDE, "out": INSIDE}}
    Path("a.json").write_text(json.dumps(attacks))
    with pytest.raises(AuditError, match=r"'lira\.in'.*--in-column"):
        dpaudit.estimate(file="a.json")
    assert_same("a.json", in_column="lira.in", out_column="lira.out")


def test_a_sheet_of_scores_is_named():
    with pd.ExcelWriter("a.xlsx") as book:
        pd.DataFrame(RECORDS[:30]).to_excel(book, sheet_name="pilot")
        pd.DataFrame(RECORDS).to_excel(book, sheet_name="final")
    with pytest.raises(AuditError, match=r"'pilot', 'final'.*--sheet"):
        dpaudit.estimate(file="a.xlsx")
    assert_same("a.xlsx", sheet="final")
    assert_same("a.xlsx", sheet=2)


def test_scores_may_be_percentages():
    Path("a.csv").write_text(table("score,member", "{s}%,{m}"))
    np.testing.assert_allclose(dpaudit.estimate(file="a.csv").scores, SCORES / 100)
