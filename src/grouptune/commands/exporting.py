"""Defines the command that exports a trained model."""

from pathlib import Path
from typing import Annotated

import typer

import grouptune
from grouptune.commands.messages import report_errors

app = typer.Typer()


@app.command()
def export(
    run: Path,
    folder: Path,
    trusted: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")] = False,
    dtype: Annotated[str, typer.Option(help="float32, bfloat16 or float16.")] = "float32",
    gguf: Annotated[bool, typer.Option("--gguf", help="Also write model.gguf, and a Modelfile for Ollama.")] = False,
    push_to_hub: Annotated[str | None, typer.Option(metavar="OWNER/NAME", help="Then upload the folder.")] = None,
    public: Annotated[
        bool, typer.Option("--public", help="Allow a public repository, and make a new one public.")
    ] = False,
) -> None:
    """Write the newest model of RUN, or a checkpoint, to FOLDER with a model card. Adapters are merged."""
    with report_errors():
        grouptune.export(
            run, folder, trust_remote_code=trusted, dtype=dtype, gguf=gguf, push_to_hub=push_to_hub, public=public
        )
