"""Paired runs of a training function, through a script that gives it a small model and records."""

import contextlib
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from dpaudit.core.errors import UserCodeError
from dpaudit.tracing import evidence
from dpaudit.tracing.experiments import Experiments
from dpaudit.tracing.launcher import Launcher
from dpaudit.tracing.ledger import RETURNED, RunSpec
from dpaudit.tracing.premises.faults import BLACK_BOX
from dpaudit.verdicts.claim import ClaimSettings
from dpaudit.verdicts.evidence import Evidence

_PARAMETERS = {"weight_0": (4, 6), "bias_0": (4,), "weight_1": (3, 4)}
_SCRIPT = """import sys
from dpaudit.tracing.watch import function
sys.path[:] = {path!r}
function.train({job!r})
"""


def paired(
    code: str | Callable[..., Any],
    form: str,
    records: int,
    claimed: ClaimSettings,
    seed: int,
    timeout: float,
) -> Evidence | str:
    """What the runs show, or why they measured nothing. `form` is "arrays", or a mechanism.

    A model with a sequence axis shows more faults of a norm, but not all code can take one.
    """
    imports = Path(code.rpartition(":")[0] if isinstance(code, str) else "").resolve()
    with Launcher.of(imports, timeout, is_shown=False) as launcher:
        script, job = launcher.scratch / "function.py", launcher.scratch / "function.pickle"
        script.write_text(_SCRIPT.format(path=sys.path, job=str(job)), "utf-8")
        spec = RunSpec(
            script, (), launcher.scratch, "function", released=(Path(RETURNED),), seed=seed
        )
        for model in ("sequences", form) if form == "dp-sgd" else (form,):
            job.write_bytes(cloudpickle.dumps((code, model, _records(form, records))))
            experiments = Experiments(launcher, spec, 1, None, claimed.delta)
            with contextlib.suppress(UserCodeError):  # It is shown if the probes meet it too.
                runs = experiments.run()
                break
        else:
            return "it failed on an ordinary model and records"
        if not runs.watch.steps or (runs.reference and runs.reference.failure):
            return "no Gaussian noise was seen to be added to a sum"
        found, _ = evidence.evidence(runs, claimed, experiments.confirms)
    voiding = {name: _of_code(words) for name, words in found.voiding.items()}
    causes = (found.refutation, found.powerless)
    refutation, powerless = (words and _of_code(words) for words in causes)
    return replace(found, refutation=refutation, powerless=powerless, voiding=voiding)


def _records(form: str, count: int) -> dict[str, np.ndarray]:
    """Most gradients are some tens long: above any usual clip norm, and within half precision."""
    rng = np.random.default_rng(0)
    if form == "arrays":
        return {
            k: 10 * rng.standard_normal((count, *s), np.float32) for k, s in _PARAMETERS.items()
        }
    sizes = rng.choice(np.array([0.1, 10], np.float32), (count, 1))
    return {"features": sizes * rng.standard_normal((count, 32), np.float32)}


def _of_code(words: str) -> str:
    words = re.sub(r"\b([Tt])he script\b", r"\1he code", words.replace(BLACK_BOX, ""))
    return words.replace(RETURNED, "the returned model").strip()
