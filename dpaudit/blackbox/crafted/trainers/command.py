"""The trainer of any program, which reads and writes the arrays of `arrays.py` as NPZ files."""

import contextlib
import functools
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from dpaudit.blackbox.crafted.probes.base import ProbeCall, TrainedWeights, Training
from dpaudit.blackbox.crafted.trainers import arrays
from dpaudit.core.errors import AuditError, UserCodeError
from dpaudit.execution.resume import Arrays
from dpaudit.results import files

_FILES = ("parameters", "records", "weights")
_PLACEHOLDER = re.compile(r"\{(parameters|records|weights|seed)\}")
_SHOWN_BYTES = 4000


def words_of(command: str) -> list[str]:
    """The command's words, as a shell would split them. On Windows a backslash escapes nothing."""
    lexer = shlex.shlex(command, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    lexer.escape = "" if sys.platform == "win32" else "\\"
    try:
        words = list(lexer)
    except ValueError as error:
        raise AuditError(f"--command: it cannot be split into words ({error}).") from None
    for name in ("records", "weights"):
        if f"{{{name}}}" not in command:
            raise AuditError(
                f"--command: it lacks {{{name}}}. Its form is 'PROGRAM {{parameters}} {{records}} "
                "{weights}', where dpaudit puts the paths of three NPZ files."
            )
    return words


def server(words: list[str], timeout: float, seed: int) -> Callable[[ProbeCall], Arrays]:
    return functools.partial(ProbeCall.run, trainer=CommandTrainer(words, timeout), seed=seed)


@dataclass(frozen=True)
class CommandTrainer:
    words: list[str]
    timeout: float

    def train(self, training: Training, rng: np.random.Generator) -> TrainedWeights:
        with tempfile.TemporaryDirectory(prefix="dpaudit-") as folder:
            paths, log = {name: Path(folder, f"{name}.npz") for name in _FILES}, Path(folder, "log")
            shapes = _write(training, paths)
            values = {"seed": str(rng.integers(2**31))} | {k: str(v) for k, v in paths.items()}
            try:
                self._run([_PLACEHOLDER.sub(lambda m: values[m[1]], w) for w in self.words], log)
                if not paths["weights"].exists():
                    raise UserCodeError("The command wrote no weights to {weights}.")
                if (returned := files.read_arrays(paths["weights"])) is None:
                    raise UserCodeError(
                        "The command's {weights} is not an NPZ file of plain arrays."
                    )
                return arrays.weights(returned, shapes, "The command")
            except UserCodeError as error:
                raise UserCodeError(f"{error} {_ending(log)}") from None

    def _run(self, words: list[str], log: Path) -> None:
        with log.open("wb") as output:
            try:
                process = psutil.Popen(words, stdout=output, stderr=subprocess.STDOUT)
            except OSError as error:
                raise AuditError(f"--command: cannot run {words[0]!r}: {error.strerror}.") from None
        try:
            status = process.wait(self.timeout)
        except psutil.TimeoutExpired:
            for one in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.Error):
                    one.kill()
            raise UserCodeError(
                f"The command timed out after {self.timeout:g} s. --timeout sets that limit."
            ) from None
        if status:
            raise UserCodeError(f"The command failed with status {int(status)}.")


def _write(training: Training, paths: dict[str, Path]) -> dict[str, tuple[int, ...]]:
    """Write the command's inputs, and return the parameters' shapes."""
    parameters, records = arrays.problem(training)
    for name, values in (("parameters", parameters), ("records", records)):
        try:
            np.savez(paths[name], **values)  # type: ignore[arg-type]
        except OSError as error:
            raise AuditError(f"Cannot write {paths[name]}: {error.strerror}.") from None
    return {name: values.shape for name, values in parameters.items()}


def _ending(log: Path) -> str:
    with log.open("rb") as output:
        output.seek(max(0, log.stat().st_size - _SHOWN_BYTES))
        text = output.read().decode(errors="replace").rstrip()
    return f"Its output ended:\n{text}" if text else "It printed nothing."
