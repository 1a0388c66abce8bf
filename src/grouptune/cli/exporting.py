"""The command that ships a trained model."""

from pathlib import Path
from typing import Annotated

import typer

import grouptune
from grouptune.cli.messages import report_errors

app = typer.Typer()


@app.command()
def export(
    run: Path,
    folder: Path,
    trusted: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")] = False,
) -> None:
    """Write the newest model of RUN, or a checkpoint, to FOLDER for plain transformers. Adapters are merged."""
    with report_errors():
        grouptune.export(run, folder, trust_remote_code=trusted)
