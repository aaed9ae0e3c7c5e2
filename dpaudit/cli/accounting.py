"""The commands about accountants."""

from typing import Annotated

from typer import Argument, Option

import dpaudit
from dpaudit.cli import options
from dpaudit.cli.output import finish


def account(
    recipe: options.RecipeArgument = None,
    overrides: options.Overrides = None,
    noise_multiplier: options.NoiseMultiplier = None,
    sample_rate: options.SampleRate = None,
    steps: options.Steps = None,
    epsilon: Annotated[
        float | None, Option(help="Find the noise that reaches this epsilon.")
    ] = None,
    delta: Annotated[float | None, Option(help="By default 1e-5, or the recipe's.")] = None,
    adjacency: Annotated[str | None, Option(help="add-remove or replace-one.")] = None,
    records_per_unit: Annotated[
        int | None, Option(metavar="K", help="Give the epsilon of a user with up to K records.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Give upper bounds on epsilon, without training."""
    finish(
        dpaudit.account,
        as_json,
        settings=options.settings(overrides),
        recipe=recipe,
        noise_multiplier=noise_multiplier,
        sample_rate=sample_rate,
        steps=steps,
        epsilon=epsilon,
        delta=delta,
        adjacency=adjacency,
        records_per_unit=records_per_unit,
    )


_AXIS = "A value to test, in place of the default ones. Repeat it."


def test_accountant(
    accountant: Annotated[
        str,
        Argument(
            metavar="FILE.py:FUNCTION",
            help="Or opacus:prv|rdp|gdp, dp-accounting:pld|rdp, or dpaudit.",
        ),
    ],
    recipe: Annotated[
        str | None, Argument(help="For any mechanism but Poisson-sampled DP-SGD.")
    ] = None,
    overrides: options.Overrides = None,
    threat_model: Annotated[
        str | None, Option(help="With a recipe: transcript, or final-model.")
    ] = None,
    noise_multiplier: Annotated[list[float] | None, Option(help=_AXIS)] = None,
    sample_rate: Annotated[list[float] | None, Option(help=_AXIS)] = None,
    steps: Annotated[list[int] | None, Option(help=_AXIS)] = None,
    delta: Annotated[list[float] | None, Option(help=_AXIS)] = None,
    false_alarm: options.FalseAlarm = 0.001,
    timeout: Annotated[float, Option(help="Seconds for one answer.")] = 15.0,
    out: options.Out = None,
    workers: options.Workers = None,
    as_json: options.Json = False,
) -> None:
    """Try to refute an accountant."""
    finish(
        dpaudit.test_accountant,
        as_json,
        settings=options.settings(overrides),
        accountant=accountant,
        recipe=recipe,
        threat_model=threat_model,
        noise_multiplier=noise_multiplier,
        sample_rate=sample_rate,
        steps=steps,
        delta=delta,
        false_alarm=false_alarm,
        timeout=timeout,
        out=out,
        workers=workers,
    )
