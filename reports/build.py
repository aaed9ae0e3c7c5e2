"""Rebuild gap reports: `python reports/build.py [NAME...]`, by default all of them.

Each folder here holds a recipe. Its audit runs under dpaudit-out/reports/, where it can resume and
where the full HTML report stays. The result and the main figures are copied back.
"""

import json
import shutil
import sys
import time
import tomllib
from pathlib import Path

from matplotlib.figure import Figure

import dpaudit
from dpaudit.core.rounding import down
from dpaudit.reports import accountant, canvas

HERE = Path(__file__).parent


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
    with canvas.style():
        (folder / "gap.png").write_bytes(canvas.render(accountant.figure(searches), "png"))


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


def build(folder):
    began, out = time.monotonic(), Path("dpaudit-out/reports") / folder.name
    if "accountants" in (recipe := tomllib.loads((folder / "recipe.toml").read_text())):
        return scorecard(folder, recipe["accountants"])
    result = dpaudit.run(folder / "recipe.toml", out=out)
    for name in ("result.json", "gap.png", "accuracy.png"):
        # Only a report that is about accuracy keeps that figure, by already having it.
        if name != "accuracy.png" or (folder / name).exists():
            shutil.copyfile(out / name, folder / name)
    if folder.name == "zeroth-order-methods":
        with canvas.style():
            (folder / "gap.png").write_bytes(canvas.render(observers(result.points), "png"))
    print(f"# {folder.name}, in {time.monotonic() - began:.0f} s\n{result}\n", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(path.parent.name for path in HERE.glob("*/recipe.toml")):
        build(HERE / name)
