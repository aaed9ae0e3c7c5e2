"""`check`: audit the user's own training code."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dpaudit.blackbox import audit
from dpaudit.blackbox.crafted import target as crafted
from dpaudit.core import plugins
from dpaudit.core.errors import AuditError
from dpaudit.core.randomness import global_state_kept
from dpaudit.core.settings import flatten, parse
from dpaudit.execution.options import Execution
from dpaudit.readers.columns import Format
from dpaudit.reports.display import (
    Result,
    present,
)
from dpaudit.results.store import Place
from dpaudit.tracing import audit as script
from dpaudit.tracing import functions, refusals
from dpaudit.verdicts.claim import ClaimSettings
from dpaudit.verdicts.judge import Policy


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
    schedule: str | None = None,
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
    data: Any = None,
    neighbours: Place | Sequence[tuple[Any, Any]] | None = None,
    bounds: str | Sequence[Any] | Mapping[Any, Any] | None = None,
    adjacency: str | None = None,
    min_records: int | None = None,
    seconds: float | None = None,
    show_data: bool = False,
    header: bool | None = None,
    decimal: str | None = None,
    sheet: str | int | None = None,
    unit: str | None = None,
    processes: int | None = None,
    release: Sequence[Place] = (),
    keep: bool = False,
    accept: str | Sequence[str] = (),
    require: str | Sequence[str] = (),
) -> Result:
    """Test whether code has the privacy that is claimed for it.

    Args:
        train: The path of a Python script; a function `train(model, dataset) -> model`; or with
            `data` or `neighbours`, any function of one data set. A function may be named as
            `"file.py:name"`. It runs in other processes, and changes no file.
        arguments: The script's command-line arguments.
        records: How many records the function or the command expects.
        noise_multiplier, sample_rate, steps: The claim, as the parameters of DP-SGD.
        epsilon: The claim as one number: in place of the noise multiplier, or for other mechanisms
            in place of all three. A script's claim is otherwise read from Opacus's engines.
        mechanism: "zeroth-order" for a function that clips loss differences.
        schedule: The learning rate's, for code that gets no paired runs: "constant", "linear" or
            "cosine".
        runs: Trainings for the main probe, of which more give more power. For a script, the
            pairs of runs in which records are left out. For a function of data, a budget of runs in
            place of `seconds`, with which one seed gives one result.
        timeout: Seconds for one training of a function, by default 120; or for which a script may
            make no progress, by default 1800.
        out: A folder for the runs and the report. Without it nothing is written.
        workers: Processes: by default one per core for a function, and up to two for a script.
        scheduler: The address of a Dask scheduler, whose workers then run a function. They must
            see the code's file at the same path.
        stop_after: End a script after this many noised steps.
        strict: Make the verdict inconclusive, and not consistent, if there is any finding.
        arrays: The function is `train(parameters, records) -> parameters`, on dicts of NumPy
            arrays. `records[name]` is [records, *parameters[name].shape], and holds the gradients.
        command: In place of `train`, a program that does the same through NPZ files, as
            `"PROGRAM {parameters} {records} {weights}"`. It is run with no shell.
        data: The file of private records that a script reads, if it does not call `private`. For a
            function, records to search for neighbours from: a file, a data frame, an array, a list,
            or a tuple or dict of those.
        neighbours: In place of that search, a list of pairs of data sets, or its `"file.py:name"`.
        bounds: The values that the claim covers: `(low, high)` for all numbers, or by column, as
            `{"age": (0, 120), "sex": ["F", "M"]}`.
        adjacency: "add-remove", which is the default, or "replace-one".
        min_records: The size of the smallest data set that the claim covers.
        seconds: The time for the search and its test, by default 45.
        show_data: Let the witness hold values from your data.
        header, decimal, sheet: For a function's table, if it is ambiguous: see `read_data`.
        unit: The column of `data` that names each row's user. The claim is then about users.
        processes: Start a script in this many processes, as `torchrun --nproc_per_node` would.
        release: The files or folders that are published, of those that a script writes. By default
            every file of weights is.
        keep: Make a script's watched run the real training: in the real folder, with its files
            kept, and their hashes in the result.
        accept: Findings that are not to void the claim: "fixed-seed" or "duplicates".
        require: Premises that must have been checked, or the verdict is `inconclusive`.

    Example:
        >>> def unclipped_sum(values):  # Its noise would do only for values from 0 to 1.
        ...     return values.sum() + np.random.laplace(0, 1)
        >>> dpaudit.check(unclipped_sum, data=np.linspace(0, 1, 20), epsilon=1, delta=0).verdict
        'violated'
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
    policy, execution = (
        Policy.of(strict, accept, require),
        Execution(workers, progress, "cpu", scheduler),
    )
    shared = {"runs": runs, "seed": seed, "timeout": timeout}
    for_script = {"release": [*release], "keep": keep, "stop_after": stop_after}
    for_script |= {"unit": unit, "processes": processes}
    for_function = {"arrays": arrays, "command": command, "records": records, "schedule": schedule}
    for_search = {"adjacency": adjacency, "min_records": min_records, "seconds": seconds}
    form = Format(decimal, header, None if sheet is None else str(sheet))
    is_function = callable(train) or plugins.is_plugin(str(train))
    if (train is None or is_function) and (arguments or any(for_script.values())):
        raise AuditError(
            "check: only a script takes arguments after it, --unit, --processes, --release, "
            "--keep or --stop-after."
        )
    if is_function and (data is not None or neighbours is not None):
        if any(for_function.values()) or mechanism != "dp-sgd":
            raise AuditError(
                "check: --records, --arrays, --command, --schedule and --mechanism are for a "
                "training function, which takes no --data and no neighbours."
            )
        from dpaudit.blackbox.searched import target as searched  # Pandas is slow to import.

        code = train if callable(train) else str(train)
        others = for_search | shared | {"show_data": show_data}
        target = searched.of(code, data, neighbours, bounds, form, claimed, execution, **others)
        return present(audit.run(train, target, claimed, policy, out, progress))
    searching = (neighbours, bounds or None, show_data or None, *for_search.values())
    if any(one is not None for one in searching) or form != Format():
        raise AuditError(
            "check: --neighbours, --bounds, --adjacency, --min-records, --seconds, --show-data, "
            "--header, --decimal and --sheet are for a function of data, as in FILE.py:FUNCTION "
            "--data FILE."
        )
    if train is None or is_function:
        if data is not None:
            raise AuditError("check: --data needs a script, or FILE.py:FUNCTION.")
        options = crafted.ProbeOptions.of(**for_function, mechanism=mechanism, **shared)
        if not (train is None or callable(train) or arrays):
            refusals.require_watchable(Path(str(train).rpartition(":")[0]))
        target = crafted.of(train, claimed, options, execution, functions.paired)
        return present(audit.run(train, target, claimed, policy, out, progress))
    if any(for_function.values()) or mechanism != "dp-sgd":
        raise AuditError(
            "check: --records, --arrays, --command, --schedule and --mechanism are for a function, "
            "as in FILE.py:train."
        )
    asked = parse(script.ScriptOptions, dict(flatten(for_script | shared | {"data": data})))
    return present(script.run(str(train), arguments, claimed, asked, policy, out, execution))
