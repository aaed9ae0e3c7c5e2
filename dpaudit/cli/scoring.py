"""The command for scores that the user already has."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import dpaudit
from dpaudit.cli import options
from dpaudit.cli.output import finish


def estimate(
    file: Annotated[
        list[Path] | None,
        Argument(metavar="FILE [FILE]", help="CSV, JSON, Parquet, xlsx or NumPy."),
    ] = None,
    delta: options.Delta = 1e-5,
    epsilon: options.ClaimedEpsilon = None,
    noise_multiplier: options.NoiseMultiplier = None,
    sample_rate: options.SampleRate = None,
    steps: options.Steps = None,
    confidence: options.Confidence = 0.95,
    false_alarm: options.FalseAlarm = 0.001,
    direction: Annotated[str | None, Option(help="A member scores higher, or lower.")] = None,
    one_run: Annotated[
        bool, Option("--one-run", help="The rows are records of one model.")
    ] = False,
    guesses: Annotated[
        int | None, Option(help="With --one-run: a number of guesses, fixed beforehand.")
    ] = None,
    correct: Annotated[int | None, Option(help="The right guesses, in place of a file.")] = None,
    canaries: Annotated[int | None, Option(help="With --correct: the records with a coin.")] = None,
    members: Annotated[
        list[Path] | None, Option(help="A file of the members' scores. Repeat it to join several.")
    ] = None,
    non_members: Annotated[list[Path] | None, Option(help="The same for the non-members.")] = None,
    memberships: Annotated[
        list[Path] | None, Option(help="A file of 1/0 for FILE's scores.")
    ] = None,
    score_column: Annotated[str | None, Option(help="Its name, or its number from 1.")] = None,
    member_column: Annotated[str | None, Option(help="Its name, or its number from 1.")] = None,
    member_label: Annotated[str | None, Option(help="The value in it that means a member.")] = None,
    decimal: options.Decimal = None,
    header: options.Header = None,
    sheet: options.SheetOption = None,
    in_column: Annotated[
        str | None, Option(help="The members' scores, if each world is a column.")
    ] = None,
    out_column: Annotated[str | None, Option(help="The non-members' scores, likewise.")] = None,
    tp: Annotated[int | None, Option(help="True positives, in place of a file.")] = None,
    fn: Annotated[int | None, Option(help="False negatives.")] = None,
    fp: Annotated[int | None, Option(help="False positives.")] = None,
    tn: Annotated[int | None, Option(help="True negatives.")] = None,
    require: options.Require = None,
    out: options.Out = None,
    as_json: options.Json = False,
) -> None:
    """Give bounds from your own membership scores.

    With --out it also writes a report.
    """
    if len(memberships or ()) > 1:
        raise dpaudit.AuditError("--memberships: give one file, with a row for each score.")
    counts = [count for count in (tp, fn, fp, tn) if count is not None]
    finish(
        dpaudit.estimate,
        as_json,
        counts=counts or None,
        file=file,
        delta=delta,
        epsilon=epsilon,
        noise_multiplier=noise_multiplier,
        sample_rate=sample_rate,
        steps=steps,
        confidence=confidence,
        false_alarm=false_alarm,
        direction=direction,
        one_run=one_run,
        guesses=guesses,
        correct=correct,
        canaries=canaries,
        members=members or None,
        non_members=non_members or None,
        memberships=memberships[0] if memberships else None,
        score_column=score_column,
        member_column=member_column,
        member_label=member_label,
        decimal=decimal,
        header=header,
        sheet=sheet,
        in_column=in_column,
        out_column=out_column,
        require=require or (),
        out=out,
    )
