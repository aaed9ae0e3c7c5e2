"""Run the manual's code blocks and its notebook: `python tests/manual.py [PAGE...]`.

Each page gets an empty folder with the examples in it, and its blocks run there in order. The
README must do without the examples. Python that begins with a file's name is saved as that. A shell
command must exit with the status of the verdict that its comment names, or else with 0. A recipe
must load and be accounted for. A block that cannot run here follows `<!-- not run: WHY -->`, and
`make` is left to `.ci/run` itself.

The examples draw secret noise, as a user's do, so a correct one misses its verdict at about the
false-alarm level. A page that fails is therefore shown, and must then pass twice in a row.
"""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"(?ms)^(?:<!-- not run: ([^\n]*) -->\n)?```(\w*)\n(.*?)^```$")
STATUS = {"violated": 1, "inconclusive": 3}
NOTEBOOK = """
import sys, nbclient, nbformat
nbclient.execute(nbformat.read(sys.argv[1], 4), timeout=600)
"""


def pages():
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *ROOT.glob("docs/*.ipynb")]


def shell_script(code):
    lines = []
    for command in filter(str.strip, code.replace("\\\n", "").splitlines()):
        if command.endswith("&"):
            lines.append(command)
        elif not command.startswith("make "):
            named = re.findall(r"\w+", command.partition("  # ")[2])
            expected = next((STATUS[word] for word in named if word in STATUS), 0)
            lines += [
                command,
                f'[ $? = {expected} ] || {{ echo "Not status {expected}"; exit 1; }}',
            ]
    return "\n".join(lines)


def commands(page, folder):
    """Each block as a command's words, once any file that it needs is in `folder`."""
    if page.suffix == ".ipynb":
        yield [sys.executable, "-c", NOTEBOOK, page]
        return
    for excuse, language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if excuse:
            print(f"{page.name}: one block is not run: {excuse}", flush=True)
        elif language == "sh":
            yield ["bash", "-xc", shell_script(code)]
        elif language == "python" and (named := re.match(r"# (\w+\.py)\n", code)):
            (folder / named[1]).write_text(code, encoding="utf-8")
        elif language == "python":
            (folder / "block.py").write_text(code, encoding="utf-8")
            yield [sys.executable, *(["-m", "pytest"] if "def test_" in code else []), "block.py"]
        elif language == "toml":
            (folder / "block.toml").write_text(code, encoding="utf-8")
            yield ["dpaudit", "account", "block.toml"]
        elif language not in ("text", "pycon"):  # test_manual.py runs the docstrings' examples.
            raise ValueError(f"{page.name} has a block in an unknown language, {language!r}")


def run(page):
    """Whether all the page's blocks ran as they should."""
    began, count = time.monotonic(), 0
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    options = {
        "env": os.environ | {"PATH": path, "OMP_NUM_THREADS": "1"},
        "start_new_session": True,
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for examples in () if page.name == "README.md" else ("attacks", "canaries", "examples"):
            shutil.copytree(ROOT / examples, folder / examples)
        (folder / ".venv").symlink_to(sys.prefix)
        for words in commands(page, folder):
            with (folder / "output").open("w") as out:
                process = subprocess.Popen(words, stdout=out, stderr=out, cwd=folder, **options)
            try:
                status = process.wait(900)
            finally:
                with contextlib.suppress(ProcessLookupError):  # The servers that a block started.
                    os.killpg(process.pid, signal.SIGKILL)
            if status:
                print(f"FAILED {page.name}:\n{(folder / 'output').read_text()[-4000:]}", flush=True)
                return False
            count += 1
    if count:
        print(f"{page.name}: {count} ran in {time.monotonic() - began:.0f} s", flush=True)
    return True


def holds(page):
    return run(page) or (run(page) and run(page))


if __name__ == "__main__":
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(holds, [Path(one).resolve() for one in sys.argv[1:]] or pages()))
    sys.exit(not all(results))
