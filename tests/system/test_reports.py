"""The report's page, its figures, and a sweep's summaries."""

import csv
import hashlib
import itertools
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, gaussians
from matplotlib.figure import Figure

import dpaudit
from dpaudit import AuditError
from dpaudit.reports import canvas, scores, summaries
from dpaudit.results.audit import Point

HOSTILE = "=SUM(1)_[x] 50% & $\\frac$ \\input{x} ^^M ~ --"
FLAT = {"models": 400, "task.data": "flat", "mechanism.steps": 4}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    cases = {HOSTILE: {"mechanism": {"clip": 2.0}}, "plain": {}}
    recipe = FLAT | {"cases": cases, "sweep": {"mechanism.noise_multiplier": [1.0, 3.0]}}
    return dpaudit.run(recipe, out=tmp_path_factory.mktemp("sweep"), workers=1, progress=False)


def visible(result):
    """The page's text, without what is folded away."""
    page = re.sub(r"(?s)<(details|style)>.*?</\1>", "", result.report.read_text(encoding="utf-8"))
    return " ".join(re.sub(r"<[^>]*>", " ", page).split())


def test_the_page_leads_with_the_verdict_and_says_what_was_audited():
    members, others = gaussians(0, 1000)
    np.savez("scores.npz", members=members, non_members=others)
    claim = {"noise_multiplier": 1.0, "sample_rate": 1.0, "steps": 1}
    result = dpaudit.estimate(file="scores.npz", out="a", **claim)
    digest, page = hashlib.sha256(Path("scores.npz").read_bytes()).hexdigest(), visible(result)
    parts = ["Consistent", "Claimed Found", "p-value", "0.001 or less", "the best attack"]
    parts += ["Not tested", result.date, "numpy", digest, "dpaudit estimate"]
    assert [page.index(part) for part in parts] == sorted(page.index(part) for part in parts)
    assert "Clopper-Pearson" not in page and "never erred" not in page
    assert "by no more than chance" in page  # A tight attack crosses the claim's curve somewhere.


def test_a_sampled_claim_is_said_not_to_be_gaussian():
    def condition(rate):
        claim = {"noise_multiplier": 0.8, "sample_rate": rate, "steps": 100}
        return dpaudit.estimate(*gaussians(0, 50, 0.1), **claim).epsilon_gaussian_condition

    assert "the claim's is not" in condition(0.01) and "is not" not in condition(1.0)


@pytest.mark.parametrize(
    ("noise", "claim", "shown"),
    [
        ("normal", {}, True),
        ("normal", {"noise_multiplier": 1.0, "sample_rate": 1.0, "steps": 1}, True),
        ("normal", {"noise_multiplier": 0.5, "sample_rate": 0.1, "steps": 100}, False),
        ("laplace", {"epsilon": 1.0}, False),
        ("laplace", {}, False),
    ],
)
def test_the_gaussian_figure_is_shown_only_where_it_could_be_a_bound(noise, claim, shown):
    scores = getattr(np.random.default_rng(0), noise)([[1], [0]], size=(2, 2000))
    result = dpaudit.estimate(*scores, **claim)
    drawn = result.plot(series=["gaussian", "lower"]).legends[0].get_texts()
    assert result.epsilon_gaussian > 3 and result.epsilon_gaussian_applies == shown
    assert ("if Gaussian" in str(result)) == ("if Gaussian" in result._repr_html_()) == shown
    assert any("Gaussian" in text.get_text() for text in drawn) == shown


def test_the_sampling_band_holds_the_true_curve():
    from scipy.stats import norm

    rates, outcome = np.geomspace(1e-3, 0.99, 40), dpaudit.estimate(*gaussians(0, 9)).model_copy()
    for seed in range(20):
        point = Point(outcome, gaussians(seed, 500).ravel(), np.arange(1000) < 500, None)
        (low, high), truth = scores.band(point, rates), norm.cdf(norm.ppf(rates) + 1)
        assert (low <= truth).all() and (truth <= high).all() and (high - low)[-8] < 0.35


def test_summaries_hold_every_point_and_keep_text_as_text(sweep):
    with (sweep.report.parent / "summary.csv").open(newline="", encoding="utf-8") as file:
        table = list(csv.DictReader(file))
    frame = sweep.to_frame()
    assert list(frame.columns) == list(table[0]) and set(frame["case"]) == {HOSTILE, "plain"}
    assert {row["case"] for row in table} == {f"'{HOSTILE}", "plain"}
    for name in ("epsilon_lower", "epsilon_upper", "epsilon_attainable"):
        values = [getattr(point, name) for point in sweep.points]
        assert [float(row[name]) for row in table] == values == frame[name].tolist()
    assert sweep.to_frame(steps=True)["steps"].tolist() == [1, 2, 3, 4] * 4

    lines = (sweep.report.parent / "summary.tex").read_text(encoding="utf-8").splitlines()
    body = [re.split(r"(?<!\\)&", line) for line in lines if line.endswith("\\\\")]
    header, *body = body
    assert header[:2] == ["Case ", " Noise multiplier "] and [len(c) for c in body] == [9] * 4
    rest = re.sub(r"\\text[a-z]+\{\}|\\[#$%&_{}]|\{[][*'-]\}", "", body[0][0])
    assert "input" in rest and not set(rest) & set("\\#$%&_{}^~[]")
    for cells, point in zip(body, sweep.points, strict=True):
        assert float(cells[4]) <= point.epsilon_lower and float(cells[5]) >= point.epsilon_upper


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no LaTeX")
def test_the_table_compiles(sweep):
    table = summaries.as_tex(sweep)
    Path("a.tex").write_text(
        f"\\documentclass{{article}}\\begin{{document}}\n{table}\\end{{document}}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "a.tex"], check=True, capture_output=True)


def test_a_users_own_summary_is_left_alone(capsys):
    shutil.copytree(ROOT / "tests/stored/release-1/sweep", "a")
    Path("a/summary.csv").write_text("mine")
    dpaudit.report("a")
    assert Path("a/summary.csv").read_text() == "mine" and Path("a/summary.tex").exists()
    assert "left as it is" in capsys.readouterr().err


def drawn(axes):
    return [line.get_ydata().tolist() for line in axes.lines if len(line.get_ydata())]


def test_figures_are_matplotlibs_and_draw_on_the_users_axes(sweep):
    figure = sweep.plot(series=["lower"], size=(5, 2))
    assert isinstance(figure, Figure) and tuple(figure.get_size_inches()) == (5, 2)
    lower = [point.epsilon_lower for point in sweep.points]
    assert [drawn(axes) for axes in figure.axes] == [[lower[:2]], [lower[2:]]]
    assert figure.axes[0].get_xlabel() == "noise multiplier"

    mine = Figure()
    grid = mine.subplots(2, 3)
    assert sweep.plot("gap", grid[0, 0], series=["lower"]) is mine
    assert drawn(grid[0, 0]) == [lower[:2], lower[2:]]
    sweep.plot("steps", grid[0, 1], series=["upper"], where={"case": "plain"})
    steps = [[stop.epsilon_upper for stop in point.trajectory] for point in sweep.points[2:]]
    assert drawn(grid[0, 1]) == steps
    sweep.plot(ax=grid[1, :2], x="case")
    assert [bar.get_width() for bar in grid[1, 0].containers[0]] == lower[::2]
    sweep.points[0].plot("roc", grid[0, 2])
    assert canvas.render(mine, "png")  # Outside our style, the case's dollars must not be math.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "rock"}, "'roc'"),
        ({"kind": "noise"}, "Its figures are: gap, steps"),
        ({"series": ["lowr"]}, "'lower'"),
        ({"x": "steps"}, "not swept"),
        ({"where": {"case": "other"}}, "Its values are"),
        ({"ax": Figure().subplots(3)}, "2 panels"),
    ],
)
def test_a_figure_that_cannot_be_drawn_says_why(sweep, options, message):
    with pytest.raises(AuditError, match=message):
        sweep.plot(**options)


def test_repeats_are_audits_with_their_own_seeds_and_are_drawn_as_one_with_its_spread(audit):
    small = {"task.data": "flat", "seed": 5, "mechanism.noise_multiplier": 1.0}
    result = audit(small | {"repeats": 4, "sweep": {"mechanism.steps": [4, 8]}})
    assert [point.recipe["seed"] for point in result.points] == [5, 6, 7, 8] * 2
    assert result.points[2].epsilon_lower == audit(small | {"seed": 7}).epsilon_lower
    assert result.points[0].false_alarm == result.false_alarm / 8 and "repeats=4" in result.command
    lower = np.sort(np.reshape([point.epsilon_lower for point in result.points], (2, 4)))
    (axes,) = result.plot(series=["lower"]).axes
    assert list(axes.lines[0].get_ydata()) == list(lower[:, 1])
    ends = [segment[:, 1] for segment in axes.containers[0].lines[2][0].get_segments()]
    np.testing.assert_allclose(ends, lower[:, [0, -1]])
    alone = audit({"repeats": 2})
    for one, kind in itertools.product((result, alone), ("steps", "gap", "roc")):
        assert one.plot(kind).axes
    assert alone.plot("accuracy").axes and result.plot(x="repeat").axes
    with pytest.raises(dpaudit.AuditError, match="repeats: should be greater"):
        audit({"repeats": 0})
