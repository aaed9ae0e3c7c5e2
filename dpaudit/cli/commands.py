"""The commands and their flags."""

import enum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

import dpaudit
from dpaudit.cli import accounting, options, own_training, scoring
from dpaudit.cli.output import finish

vars(typer.core)["HAS_RICH"] = False  # Or else typer 0.20 puts backslashes into plain help.

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class StatementFormat(enum.StrEnum):
    html, markdown, junit, opendp = "html", "markdown", "junit", "opendp"


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            if not (name := getattr(error, "option_name", None)):
                raise
            flags = [flag for one in self.params for flag in one.opts if flag.startswith(name)]
            hints = [f"Did you mean {flags[0]}?"] if flags else []
            hints += ["A script's own arguments go after `--`."] * (self.name == "check")
            if not hints:
                raise
            raise dpaudit.AuditError(" ".join([f"no such option: {name}.", *hints])) from None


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
    """Test whether a claim of differential privacy is true.

    Exit status: 0 consistent or no claim, 1 violated, 2 bad input or failure, 3 inconclusive.
    """


@app.command()
def run(
    recipe: options.RecipeArgument = None,
    overrides: options.Overrides = None,
    out: options.Out = None,
    workers: options.Workers = None,
    device: Annotated[str, Option(help="cpu, or an accelerator: cuda, cuda:N, mps, ...")] = "cpu",
    scheduler: options.Scheduler = None,
    require: options.Require = None,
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
        require=require or (),
    )


@app.command()
def plan(
    recipe: options.RecipeArgument = None,
    overrides: options.Overrides = None,
    noise_ratio: Annotated[float, Option(help="The share of the noise to detect.")] = 0.75,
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
    form: Annotated[
        StatementFormat | None,
        Option("--format", help="Of a statement. All but html go to standard output."),
    ] = None,
    declare: Annotated[
        Path | None, Option(metavar="FILE.toml", help="For a statement: what no audit can see.")
    ] = None,
    require: options.Require = None,
    out: options.Out = None,
    as_json: options.Json = False,
) -> None:
    """Join the audits of one model into a statement, or rebuild a report."""
    from dpaudit.reports.rebuilding import are_of_one_model
    from dpaudit.results.folder import DEFAULT_PARENT

    if not (form or declare or require or (are_of_one_model(audits) and not as_json)):
        finish(dpaudit.report, as_json, *audits, out=out)
    given: dict[str, Any] = {"declare": declare, "require": require or ()}
    if form in (None, StatementFormat.html):
        finish(dpaudit.statement, as_json, *audits, out=out or DEFAULT_PARENT / "report", **given)
    if as_json:
        raise dpaudit.AuditError("--json: give either this or --format, not both.")
    finish(dpaudit.statement, f"to_{form}", *audits, out=out, **given)


for command in (
    scoring.estimate,
    accounting.account,
    accounting.test_accountant,
    own_training.check,
    own_training.checkpoint,
    own_training.membership,
):
    app.command(cls=_Command)(command)
