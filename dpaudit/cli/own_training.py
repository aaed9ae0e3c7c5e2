"""The commands that audit training done by the user's own code."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

import dpaudit
from dpaudit.cli import options
from dpaudit.cli.output import finish


def check(
    train: Annotated[
        str | None,
        Argument(
            metavar="FILE.py:FUNCTION|SCRIPT.py",
            help="A script; train(model, dataset); or with --data, any function of data.",
        ),
    ] = None,
    arguments: Annotated[
        list[str] | None, Argument(metavar="[-- ARGS]", help="The script's own.")
    ] = None,
    arrays: Annotated[
        bool,
        Option("--arrays", help="The function is train(parameters, records), on NumPy arrays."),
    ] = False,
    command: Annotated[
        str | None, Option(help="'PROGRAM {parameters} {records} {weights}', on NPZ files.")
    ] = None,
    records: Annotated[int | None, Option(help="The size of the data set that it expects.")] = None,
    noise_multiplier: options.NoiseMultiplier = None,
    sample_rate: options.SampleRate = None,
    steps: options.Steps = None,
    epsilon: options.ClaimedEpsilon = None,
    delta: options.Delta = 1e-5,
    mechanism: Annotated[str, Option(help="dp-sgd, or zeroth-order.")] = "dp-sgd",
    runs: Annotated[
        int | None, Option(help="Runs for the main probe, or in place of --seconds.")
    ] = None,
    confidence: options.Confidence = 0.95,
    false_alarm: options.FalseAlarm = 0.001,
    seed: Annotated[int, Option(help="Of the canaries and the global generators.")] = 0,
    timeout: Annotated[
        float | None, Option(help="Seconds for one training (120), or a script's progress (1800).")
    ] = None,
    stop_after: Annotated[
        int | None, Option(metavar="STEPS", help="End a script after this many steps.")
    ] = None,
    strict: Annotated[bool, Option("--strict", help="Let a finding fail the check.")] = False,
    data: Annotated[
        list[Path] | None, Option(help="The records that a script reads, or that a function takes.")
    ] = None,
    neighbours: Annotated[
        str | None, Option(metavar="FILE.py:NAME", help="In place of --data: a list of pairs.")
    ] = None,
    bounds: Annotated[
        list[str] | None,
        Option(metavar="[NAME=]LOW:HIGH", help="What the claim covers, or NAME=A,B,C. Repeat it."),
    ] = None,
    adjacency: Annotated[
        str | None, Option(help="For a function of data: add-remove, or replace-one.")
    ] = None,
    min_records: Annotated[
        int | None, Option(help="The smallest data set that the claim covers.")
    ] = None,
    seconds: Annotated[
        float | None, Option(help="The time for a function of data, by default 45.")
    ] = None,
    show_data: Annotated[
        bool, Option("--show-data", help="Let the witness hold values from your data.")
    ] = False,
    header: options.Header = None,
    decimal: options.Decimal = None,
    sheet: options.SheetOption = None,
    unit: Annotated[
        str | None,
        Option(metavar="COLUMN", help="Each row's user in --data. The claim is then about users."),
    ] = None,
    schedule: options.ScheduleOption = None,
    processes: Annotated[
        int | None, Option(help="Start a script in this many processes, as torchrun would.")
    ] = None,
    release: Annotated[
        list[Path] | None,
        Option(help="A file or folder of the script's that is published. Repeat it."),
    ] = None,
    keep: Annotated[
        bool, Option("--keep", help="Make a script's watched run the real training.")
    ] = False,
    accept: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A finding to accept: fixed-seed or duplicates."),
    ] = None,
    require: options.Require = None,
    out: options.Out = None,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    as_json: options.Json = False,
) -> None:
    """Audit your own script or command, or any function of data.

    The code runs several times, and changes none of your files.
    """
    from dpaudit.results.folder import fresh_for

    if data and len(set(data)) > 1:
        raise BadParameter(
            "it names one file. Mark the records of several in the script, with "
            "dpaudit.private(x, y).",
            param_hint="--data",
        )
    finish(
        dpaudit.check,
        as_json,
        arguments=arguments or (),
        out=out or fresh_for("check"),
        train=train,
        arrays=arrays,
        command=command,
        records=records,
        noise_multiplier=noise_multiplier,
        sample_rate=sample_rate,
        steps=steps,
        epsilon=epsilon,
        delta=delta,
        mechanism=mechanism,
        runs=runs,
        confidence=confidence,
        false_alarm=false_alarm,
        seed=seed,
        timeout=timeout,
        stop_after=stop_after,
        strict=strict,
        data=data[0] if data else None,
        neighbours=neighbours,
        bounds=bounds,
        adjacency=adjacency,
        min_records=min_records,
        seconds=seconds,
        show_data=show_data,
        header=header,
        decimal=decimal,
        sheet=sheet,
        unit=unit,
        processes=processes,
        schedule=schedule,
        release=release or (),
        keep=keep,
        accept=accept or (),
        require=require or (),
        workers=workers,
        scheduler=scheduler,
    )


def checkpoint(
    manifest: Annotated[Path, Argument(help="The file that dpaudit.plant wrote.")],
    checkpoint: Annotated[Path, Argument(help="The weights: a file, or a Hugging Face folder.")],
    model: options.Model = None,
    reference: Annotated[Path | None, Option(help="The weights before training.")] = None,
    clip_share: Annotated[
        float | None, Option(help="With per-layer clipping: the gauge's bound over the clip norm.")
    ] = None,
    schedule: options.ScheduleOption = None,
    epsilon: options.ClaimedEpsilon = None,
    noise_multiplier: options.NoiseMultiplier = None,
    sample_rate: options.SampleRate = None,
    steps: options.Steps = None,
    delta: options.Delta = 1e-5,
    confidence: options.Confidence = 0.95,
    false_alarm: options.FalseAlarm = 0.001,
    require: options.Require = None,
    out: options.Out = None,
    as_json: options.Json = False,
) -> None:
    """Audit one model trained with planted canaries."""
    finish(
        dpaudit.audit_checkpoint,
        as_json,
        manifest=manifest,
        checkpoint=checkpoint,
        model=model,
        reference=reference,
        clip_share=clip_share,
        schedule=schedule,
        epsilon=epsilon,
        noise_multiplier=noise_multiplier,
        sample_rate=sample_rate,
        steps=steps,
        delta=delta,
        confidence=confidence,
        false_alarm=false_alarm,
        require=require or (),
        out=out,
    )


def membership(
    checkpoint: Annotated[Path, Argument(help="The weights: a file, or a Hugging Face folder.")],
    members: Annotated[Path, Argument(help="Training records: a table, an NPZ, or texts.")],
    non_members: Annotated[Path, Argument(help="Held-out records.")],
    model: options.Model = None,
    fair_coin: Annotated[
        bool, Option("--fair-coin", help="Declare that a fair coin made each record a member.")
    ] = False,
    label: Annotated[str | None, Option(help="A table's column of class indices.")] = None,
    drop: Annotated[list[str] | None, Option(help="A column to leave out. Repeat it.")] = None,
    sheet: options.SheetOption = None,
    header: options.Header = None,
    decimal: options.Decimal = None,
    attack: Annotated[str, Option(help="loss, lira or rmia.")] = "loss",
    reference: Annotated[
        list[Path] | None, Option(help="A model trained on neither set. Repeat it.")
    ] = None,
    epsilon: options.ClaimedEpsilon = None,
    noise_multiplier: options.NoiseMultiplier = None,
    sample_rate: options.SampleRate = None,
    steps: options.Steps = None,
    delta: options.Delta = 1e-5,
    confidence: options.Confidence = 0.95,
    false_alarm: options.FalseAlarm = 0.001,
    require: options.Require = None,
    out: options.Out = None,
    as_json: options.Json = False,
) -> None:
    """Attack one model trained without canaries.

    It bounds epsilon, and tests a claim, only with --fair-coin.
    """
    finish(
        dpaudit.audit_membership,
        as_json,
        references=reference or (),
        checkpoint=checkpoint,
        members=members,
        non_members=non_members,
        model=model,
        fair_coin=fair_coin,
        attack=attack,
        label=label,
        drop=drop or (),
        sheet=sheet,
        header=header,
        decimal=decimal,
        epsilon=epsilon,
        noise_multiplier=noise_multiplier,
        sample_rate=sample_rate,
        steps=steps,
        delta=delta,
        confidence=confidence,
        false_alarm=false_alarm,
        require=require or (),
        out=out,
    )
