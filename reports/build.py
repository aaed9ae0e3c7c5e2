"""Rebuild gap reports: `python reports/build.py [NAME...]`, by default all of them.

Each folder here holds a recipe. Its audit runs under dpaudit-out/reports/, where it can resume and
where the full HTML report stays. The result, its summary and the main figures are copied back. With
`--redraw`, the figures are drawn again from the result that is here.
"""

import argparse
import json
import shutil
import sys
import time
import tomllib
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

import dpaudit
from dpaudit.core.rounding import down
from dpaudit.mechanisms.factorisations import STRATEGIES
from dpaudit.reports import accountant, canvas, plots
from dpaudit.reports.display import present
from dpaudit.results import files
from dpaudit.results.audit import Audit, Point
from dpaudit.results.schema import Collection

HERE = Path(__file__).parent
MAIN = ["upper", "attainable", "gaussian", "lower"]
CHOICES = {
    "adversaries": {"x": "adversary.name", "series": MAIN},
    "federated": {"series": MAIN},
    "matrix-bins": {"size": (9, 3.6)},
    "matrix-mechanisms": {"size": (9, 4.6)},
}
"""How a report's figure differs from that of its page."""


def scorecard(folder, names):
    """The default search on each accountant, in one figure."""
    searches = []
    for name in names:
        began = time.monotonic()
        searches.append(search := dpaudit.test_accountant(name))
        print(
            f"# {name}, in {time.monotonic() - began:.0f} s",
            accountant.explanation(search),
            *search.findings,
            sep="\n",
            flush=True,
        )
    (folder / "result.json").write_text(
        "[\n" + ",\n".join(json.dumps(json.loads(s.to_json())) for s in searches) + "\n]\n"
    )
    save(plots.of_accountants(searches), folder / "gap.png")


def black_boxes(folder, cases):
    """Check each function. `make .venv/libraries` installs the libraries among them."""
    sys.path.insert(0, str(Path(sys.prefix, "libraries")))
    rows = []
    for case in cases:
        options, began = dict(case), time.monotonic()
        name, private = options.pop("name"), options.pop("private")
        published = options.pop("dp_sniper", None)
        result = dpaudit.check(options.pop("function"), delta=0, progress=False, **options)
        seconds, witness = round(time.monotonic() - began), result.witness
        row = {"name": name, "private": private, "claim": case.get("epsilon")}
        row |= {"verdict": result.verdict, "epsilon_lower": result.epsilon_lower}
        row |= {"dp_sniper": published, "runs": result.models, "seconds": seconds}
        print(*row.values(), witness.neighbours, witness.event[:100], sep=" | ", flush=True)
        rows.append(row | {"cause": result.cause, "witness": witness.model_dump()})
    (folder / "result.json").write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
    shown = [row for row in rows if row["claim"] and row["dp_sniper"] is None]
    axes = (figure := Figure((7.5, 7.5), layout="constrained")).subplots()
    colours = {"violated": canvas.RED, "consistent": canvas.BLUE, "inconclusive": canvas.GREY}
    for verdict, colour in colours.items():
        found = {i: row for i, row in enumerate(shown) if row["verdict"] == verdict}
        ratios = [row["epsilon_lower"] / row["claim"] for row in found.values()]
        axes.barh(list(found), ratios, color=colour, label=verdict.capitalize())
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(shown)), [row["name"] for row in shown])
    axes.set(xlabel="Lower bound at the verdict, over the claimed epsilon")
    axes.set_ylim(len(shown) - 0.4, -0.6)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    save(figure, folder / "gap.png")


def beside_published(folder, settings, redraw):
    """dpaudit's bounds at every other noise of each published Monte Carlo curve."""
    if not redraw:
        rows = [
            bounds_at(s, noise) for s in settings for _, noise in s["curves"]["Monte Carlo"][::2]
        ]
        (folder / "result.json").write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
    rows = json.loads((folder / "result.json").read_text())
    *grid, spare = (figure := Figure((9, 6), layout="constrained")).subplots(2, 3).flat
    ours = {
        "sampling_free": ("dpaudit: best bound without sampling", canvas.BLUE, "s"),
        "certified_monte_carlo": ("dpaudit: certified Monte Carlo", canvas.RED, "o"),
    }
    for axes, setting in zip(grid, settings, strict=True):
        colours = "black", canvas.ORANGE, canvas.GREY
        for (name, curve), colour in zip(setting["curves"].items(), colours, strict=True):
            epsilons, noises = zip(*curve, strict=True)
            axes.plot(noises, epsilons, color=colour, label=f"Published: {name}")
        own = [row for row in rows if row["title"] == setting["title"]]
        for key, (label, colour, marker) in ours.items():
            points = [row["noise"] for row in own], [row[key] for row in own]
            axes.plot(*points, marker, color=colour, fillstyle="none", label=label)
        axes.set(xscale="log", yscale="log", title=setting["title"])
        axes.set(xlabel="noise, on the paper's scale", ylabel="epsilon at delta 1e-05")
        for axis in (axes.xaxis, axes.yaxis):
            canvas.plain_ticks(axis)
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    spare.axis("off")
    spare.legend(*grid[0].get_legend_handles_labels(), loc="center", frameon=False)
    save(figure, folder / "gap.png")


def bounds_at(setting, noise):
    mechanism = setting["mechanism"]
    steps = mechanism["batches_per_epoch"] * mechanism["epochs"]
    norm = STRATEGIES[mechanism["strategy"]](4, steps, mechanism["batches_per_epoch"]).norm
    recipe = {"task.data": "flat", "upper_bounds.certified_monte_carlo": True}
    found = dpaudit.account(recipe | {"mechanism": mechanism | {"noise_multiplier": noise / norm}})
    row = {"title": setting["title"], "noise": noise, "noise_multiplier": noise / norm}
    row["published"] = next(e for e, n in setting["curves"]["Monte Carlo"] if n == noise)
    row["sampling_free"] = found.upper_bounds["best_per_direction"]
    row["certified_monte_carlo"] = found.upper_bounds["certified_monte_carlo"]
    print(row, flush=True)
    return row | found.heuristics


def observers(points):
    """A row for each method, with a bar for each observer. Cases are named METHOD: OBSERVER."""
    found = {tuple(point.swept["case"].split(": ")): point for point in points}
    methods, seen = (list(dict.fromkeys(names)) for names in zip(*found, strict=True))
    axes = (figure := Figure((7.5, 4.8), layout="constrained")).subplots()
    colours = canvas.GREY, canvas.SKY, canvas.GREEN
    for index, (observer, colour) in enumerate(zip(seen, colours, strict=True)):
        rows = [
            (row, found[key]) for row, m in enumerate(methods) if (key := (m, observer)) in found
        ]
        places = [row + 0.27 * (index - 1) for row, _ in rows]
        values = [point.epsilon_gaussian for _, point in rows]
        bars = axes.barh(places, values, 0.27, color=colour, label=observer.capitalize())
        axes.bar_label(bars, [down(value, 2) for value in values], padding=2, fontsize=8)
    axes.axvline(points[0].epsilon_upper, color=canvas.RED, label="Upper bound")
    axes.set_yticks(range(len(methods)), methods)
    axes.set_xlabel("Lower bound on epsilon, only if the curve is Gaussian")
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def save(figure, path):
    with canvas.style():
        path.write_bytes(canvas.render(figure, "png"))


def build(folder, redraw):
    began, out = time.monotonic(), Path("dpaudit-out/reports") / folder.name
    if "accountants" in (recipe := tomllib.loads((folder / "recipe.toml").read_text())):
        return None if redraw else scorecard(folder, recipe["accountants"])
    if "published" in recipe:
        return beside_published(folder, recipe["published"], redraw)
    if "check" in recipe:
        return None if redraw else black_boxes(folder, recipe["check"])
    if redraw:
        stored = Collection.model_validate(files.read_json(folder / "result.json"))
        result = present(Audit(stored, list(map(Point.without_scores, stored.points))))
    else:
        result = dpaudit.run(folder / "recipe.toml", out=out)
        for name in ("result.json", "summary.csv"):
            shutil.copyfile(out / name, folder / name)
    if folder.name == "zeroth-order-methods":
        save(observers(result.points), folder / "gap.png")
    else:
        save(result.plot(**CHOICES.get(folder.name, {})), folder / "gap.png")
    if folder.name == "federated":
        save(result.plot("accuracy"), folder / "accuracy.png")
    print(f"# {folder.name}, in {time.monotonic() - began:.0f} s\n{result}\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--redraw", action="store_true", help="train and account for nothing")
    given = parser.parse_args()
    for name in given.names or sorted(path.parent.name for path in HERE.glob("*/recipe.toml")):
        build(HERE / name, given.redraw)
