"""Rebuild gap reports: `python reports/build.py [NAME...]`, by default all of them.

Each folder here holds a recipe. Its audit runs under dpaudit-out/reports/, where it can resume and
where the full HTML report stays. The result and the main figures are copied back.
"""

import shutil
import sys
import time
from pathlib import Path

import dpaudit

HERE = Path(__file__).parent


def build(folder):
    began, out = time.monotonic(), Path("dpaudit-out/reports") / folder.name
    result = dpaudit.run(folder / "recipe.toml", out=out)
    for name in ("result.json", "gap.png", "accuracy.png"):
        # Only a report that is about accuracy keeps that figure, by already having it.
        if name != "accuracy.png" or (folder / name).exists():
            shutil.copyfile(out / name, folder / name)
    print(f"# {folder.name}, in {time.monotonic() - began:.0f} s\n{result}\n", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(path.parent.name for path in HERE.glob("*/recipe.toml")):
        build(HERE / name)
