"""The commands and their flags."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import dpaudit
from dpaudit.cli import accounting, options, own_training, scoring
from dpaudit.cli.output import finish

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _version(asked: bool) -> None:
    if asked:
        print(f"dpaudit {dpaudit.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Test differential privacy claims by attacking final models.

    Exit status: 0 consistent or no claim, 1 violated, 2 bad input or failure, 3 inconclusive.
    """


@app.command()
def run(
    recipe: options.Recipe = None,
    overrides: options.Overrides = None,
    out: options.Out = None,
    workers: options.Workers = None,
    device: Annotated[str, Option(help="cpu, or an accelerator: cuda, cuda:N, mps, ...")] = "cpu",
    scheduler: options.Scheduler = None,
    as_json: options.Json = False,
) -> None:
    """Train, attack, bound and report.

    An audit that was stopped resumes when its command is run again.
    """
    finish(
        dpaudit.run,
        as_json,
        settings=options.settings(overrides),
        recipe=recipe,
        out=out,
        workers=workers,
        device=device,
        scheduler=scheduler,
    )


@app.command()
def plan(
    recipe: options.Recipe = None,
    overrides: options.Overrides = None,
    noise_ratio: Annotated[float, Option(help="The share of the claimed noise to expose.")] = 0.75,
    trial: Annotated[bool, Option(help="Train for a few seconds to estimate the time.")] = True,
    workers: options.Workers = None,
    as_json: options.Json = False,
) -> None:
    """Size an audit before running it."""
    finish(
        dpaudit.plan,
        as_json,
        settings=options.settings(overrides),
        recipe=recipe,
        noise_ratio=noise_ratio,
        trial=trial,
        workers=workers,
    )


@app.command()
def init(name: Annotated[str, Argument(help="A mechanism or an adversary.")] = "default") -> None:
    """Print a commented recipe to start from."""
    print(dpaudit.init(name), end="")


@app.command()
def report(
    audits: Annotated[list[Path], Argument(metavar="DIR...", help="Folders of stored audits.")],
    out: options.Out = None,
    as_json: options.Json = False,
) -> None:
    """Rebuild one report from stored audits."""
    finish(dpaudit.report, as_json, *audits, out=out)


for command in (
    scoring.estimate,
    accounting.account,
    accounting.test_accountant,
    own_training.check,
    own_training.checkpoint,
    own_training.membership,
):
    app.command()(command)
