"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

RecipeArgument = Annotated[
    Path | None, Argument(help="A TOML recipe. Without one, the built-in default.")
]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a key, such as mechanism.steps=100."),
]
Out = Annotated[Path | None, Option(metavar="DIR", help="The folder for the results and report.")]
Workers = Annotated[
    int | None, Option(help="Training processes. By default, up to one for each core.")
]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Train on the workers of this Dask scheduler.")
]
Require = Annotated[
    list[str] | None, Option(metavar="A,B", help="Premises that must have been checked.")
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON, and nothing else.")]
NoiseMultiplier = Annotated[float | None, Option(help="The noise's deviation, in clip norms.")]
SampleRate = Annotated[float | None, Option(help="The Poisson sampling rate. 1 is a full batch.")]
Steps = Annotated[int | None, Option(help="Training steps.")]


def settings(overrides: list[str] | None) -> dict[str, Any]:
    from dpaudit.recipes.loading import parse_override

    return dict(map(parse_override, overrides or ()))


ClaimedEpsilon = Annotated[
    float | None, Option(help="The claim: alone, or for DP-SGD with --sample-rate and --steps.")
]
Delta = Annotated[float, Option(help="The delta of every epsilon.")]
Confidence = Annotated[float, Option(help="Of the lower bounds.")]
FalseAlarm = Annotated[float, Option(help="The chance of calling a true claim violated.")]
Model = Annotated[str | None, Option(metavar="FILE.py:FACTORY", help="Makes the architecture.")]
Decimal = Annotated[str | None, Option(help="The decimal mark, '.' or ','.")]
Header = Annotated[bool | None, Option(help="Whether the first row is names.")]
SheetOption = Annotated[str | None, Option(help="A workbook's sheet: its name or number.")]
ScheduleOption = Annotated[
    str | None,
    Option(help="The learning rate's, if the steps are unseen: constant, linear or cosine."),
]
