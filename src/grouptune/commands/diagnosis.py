"""Defines the command that diagnoses runs from their logs."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from grouptune.commands.messages import report_errors

app = typer.Typer()


class Severity(StrEnum):
    WARNING = "warning"
    ERROR = "error"


@app.command()
def doctor(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each run.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a report that works offline.")] = None,
    fail_on: Annotated[Severity | None, typer.Option(help="Exit with status 1 on a finding this severe.")] = None,
) -> None:
    """Say why a run is not learning. PATH is any trainer's trainer_state.json, a checkpoint or a run folder."""
    from grouptune.report.command import run_doctor

    with report_errors():
        raise typer.Exit(run_doctor(paths, as_json, html, fail_on and fail_on.value))
