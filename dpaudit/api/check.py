"""`check`: audit the user's own training code."""

from collections.abc import Callable, Sequence
from typing import Any

from dpaudit.checks import audit, targets
from dpaudit.core.randomness import global_state_kept
from dpaudit.execution.options import Execution
from dpaudit.reports.display import (
    Result,
    present,
)
from dpaudit.results.store import Place
from dpaudit.verdicts.claim import ClaimSettings


@global_state_kept()
def check(
    train: Place | Callable[..., Any] | None = None,
    arguments: Sequence[str] = (),
    *,
    records: int | None = None,
    noise_multiplier: float | None = None,
    sample_rate: float | None = None,
    steps: int | None = None,
    epsilon: float | None = None,
    delta: float = 1e-5,
    mechanism: str = "dp-sgd",
    runs: int | None = None,
    confidence: float = 0.95,
    false_alarm: float = 0.001,
    seed: int = 0,
    timeout: float | None = None,
    out: Place | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = True,
    stop_after: int | None = None,
    strict: bool = False,
    arrays: bool = False,
    command: str | None = None,
) -> Result:
    """Test whether training code has the privacy that is claimed for it.

    Args:
        train: A function `train(model, dataset) -> model`, or its name as `"file.py:train"`, or
            the path of an Opacus script. It runs in other processes.
        arguments: The script's command-line arguments.
        records: How many records the function or the command expects.
        noise_multiplier, sample_rate, steps: The claim, as the parameters of DP-SGD.
        epsilon: The claim as one number: in place of the noise multiplier, or for other mechanisms
            in place of all three. A script needs no claim.
        mechanism: "zeroth-order" for a function that clips loss differences.
        runs: Trainings for the main probe, of which more give more power. A script runs once
            unless this is given, and each run is then tested by itself.
        timeout: Seconds allowed for one training: 120 for a function, 1800 for a script.
        out: A folder for the runs and the report. Without it nothing is written.
        workers: Processes: by default one per core for a function, and one for a script, whose
            runs might write to the same files.
        scheduler: The address of a Dask scheduler, whose workers then do the runs. They must see
            the code's file at the same path.
        stop_after: End a script after this many noised steps.
        strict: Make the verdict inconclusive, and not consistent, if there is a finding.
        arrays: The function is `train(parameters, records) -> parameters`, on dicts of NumPy
            arrays. `records[name]` is [records, *parameters[name].shape], and holds the gradients.
        command: In place of `train`, a program that does the same through NPZ files, as
            `"PROGRAM {parameters} {records} {weights}"`. It is run with no shell.
    """
    claimed = ClaimSettings.of(
        epsilon=epsilon,
        noise_multiplier=noise_multiplier,
        sample_rate=sample_rate,
        steps=steps,
        delta=delta,
        confidence=confidence,
        false_alarm=false_alarm,
    )
    options = targets.Options.of(
        arrays=arrays,
        command=command,
        records=records,
        mechanism=mechanism,
        runs=runs,
        seed=seed,
        timeout=timeout,
        stop_after=stop_after,
        strict=strict,
    )
    execution = Execution(workers, progress, scheduler=scheduler)
    return present(audit.conduct(train, arguments, claimed, options, out, execution))
