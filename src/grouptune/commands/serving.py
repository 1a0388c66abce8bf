"""Defines the command that serves a model to OpenAI clients."""

from typing import Annotated

import typer

from grouptune.commands.arguments import one_recipe
from grouptune.commands.results import RunArguments

app = typer.Typer()


@app.command()
def serve_model(
    arguments: RunArguments,
    host: Annotated[str, typer.Option(help="Any but a loopback address needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(
            envvar="GROUPTUNE_API_KEY",
            metavar="KEY",
            help="What clients must send. Prefer the variable, since other users can see a command line.",
        ),
    ] = None,
    cache_tokens: Annotated[
        int,
        typer.Option(min=0, help="Tokens of finished calls to keep, so that a chat's next call need not compute them."),
    ] = 32768,
) -> None:
    """Serve the model of a run, a checkpoint or a model folder at an OpenAI-compatible address."""
    run, overrides = one_recipe(arguments)
    from grouptune.training.inference.serving import serve

    serve(run, overrides, host, port, api_key, cache_tokens)
