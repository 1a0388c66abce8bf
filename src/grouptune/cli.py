"""The command line. Heavy imports wait until a command needs them."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

import grouptune
from grouptune.errors import InputError, TrainingError
from grouptune.recipe.loading import load_recipe
from grouptune.report.terminal import describe_evaluation, printable
from grouptune.runlog.files import to_json

app = typer.Typer(
    help="Post-train Hugging Face models with GRPO and SFT.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def train(arguments: Annotated[list[str], typer.Argument(metavar="RECIPE.toml... [key=value ...]")]) -> None:
    """Run recipes in order. The same command resumes a run that was stopped."""
    with _reporting():
        recipes, overrides = _split(arguments)
        folders = [load_recipe(recipe, overrides).output_dir for recipe in recipes]  # find typos before any work
        if len(set(folders)) < len(folders):
            raise InputError("each recipe needs an output_dir of its own")
        for recipe in recipes:
            grouptune.train(recipe, *overrides)


@app.command("eval")
def evaluate(
    arguments: Annotated[list[str], typer.Argument(metavar="RECIPE.toml [key=value ...]")],
    as_json: Annotated[bool, typer.Option("--json", help="Print all metrics as one JSON object.")] = False,
) -> None:
    """Score a run's newest model on held-out rows. Override model.name to score another model."""
    with _reporting():
        recipes, overrides = _split(arguments)
        if len(recipes) > 1:
            raise InputError(f"eval takes one recipe, and {recipes[1]!r} is not of the form key=value")
        load_recipe(recipes[0], overrides)
        metrics = grouptune.evaluate(recipes[0], *overrides)
        typer.echo(to_json(metrics) if as_json else describe_evaluation(metrics))


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    overrides = [text for text in arguments if re.match(r"[\w.\s-]+=", text) and not os.path.isfile(text)]
    recipes = [text for text in arguments if text not in overrides]
    if not recipes:
        raise InputError("name a recipe file")
    return recipes, overrides


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        typer.echo(prefix + printable(self.format(record)), err=True)


@contextmanager
def _reporting() -> Iterator[None]:
    """Show notices, and turn the errors that we expect into one message and an exit status."""
    logger, handler = logging.getLogger("grouptune"), _Notices()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    except (InputError, TrainingError) as error:
        typer.echo(f"error: {printable(str(error))}", err=True)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
    finally:
        logger.removeHandler(handler)
