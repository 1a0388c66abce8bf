"""The command line. Heavy imports wait until a command needs them."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import grouptune
from grouptune.errors import InputError, TrainingError
from grouptune.interrupts import Interrupted
from grouptune.recipe.starter import STARTERS, summary, write_starter
from grouptune.report.terminal import describe_evaluation, printable
from grouptune.runlog.files import to_json

app = typer.Typer(
    help="Post-train Hugging Face models with SFT, preferences, distillation and GRPO.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def train(arguments: Annotated[list[str], typer.Argument(metavar="RECIPE.toml... [key=value ...]")]) -> None:
    """Run recipes in order. The same command resumes a run that was stopped."""
    from grouptune.recipe.loading import load_recipe

    with _report_errors():
        recipes, overrides = _split_recipes_and_overrides(arguments)
        loaded = [load_recipe(recipe, overrides) for recipe in recipes]  # find typos before any work
        if len({settings.output_dir for settings in loaded}) < len(loaded):
            raise InputError("each recipe needs an output_dir of its own")
        from grouptune.training.recipe_names import check_names

        for settings in loaded:
            check_names(settings)
        for recipe in recipes:
            grouptune.train(recipe, *overrides)


@app.command()
def check(
    arguments: Annotated[list[str], typer.Argument(metavar="RECIPE.toml [key=value ...]")],
    answers: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Score the column 'completion' of this file, with no model.")
    ] = None,
) -> None:
    """Sample a few groups, diagnose them, and estimate time and memory. Nothing is trained or written."""
    from grouptune.recipe.loading import load_recipe

    with _report_errors():
        recipe = load_recipe(*_one_recipe(arguments))
        from grouptune.training.check import check_recipe, score_answers

        typer.echo(score_answers(recipe, answers) if answers else check_recipe(recipe))


@app.command("eval")
def evaluate(
    arguments: Annotated[list[str], typer.Argument(metavar="RECIPE.toml [key=value ...]")],
    as_json: Annotated[bool, typer.Option("--json", help="Print all metrics as one JSON object.")] = False,
) -> None:
    """Score a run's newest model on held-out rows. Override model.name to score another model."""
    from grouptune.recipe.loading import load_recipe

    with _report_errors():
        recipe, overrides = _one_recipe(arguments)
        load_recipe(recipe, overrides)
        metrics = grouptune.evaluate(recipe, *overrides)
        if _is_first_worker():
            typer.echo(to_json(metrics) if as_json else describe_evaluation(metrics))


@app.command()
def export(
    run: Path,
    folder: Path,
    trusted: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")] = False,
) -> None:
    """Write the newest model of RUN, or a checkpoint, to FOLDER for plain transformers. Adapters are merged."""
    with _report_errors():
        grouptune.export(run, folder, trust_remote_code=trusted)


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

    with _report_errors():
        raise typer.Exit(run_doctor(paths, as_json, html, fail_on and fail_on.value))


@app.command()
def serve(
    environment: Annotated[str, typer.Argument(help="consulting, or file.py:Class")],
    host: str = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    sessions: Annotated[int, typer.Option(min=1, help="Episodes that may be open at once.")] = 128,
) -> None:
    """Run an environment as an OpenEnv server. Its actions and observations have one field, 'text'."""
    from grouptune.envs.openenv_client import require_openenv

    with _report_errors():
        require_openenv()
        from grouptune.envs import openenv_server

        openenv_server.serve(environment, host, port, sessions)


@app.command()
def init(task: Annotated[str | None, typer.Argument(help="Leave it out to list the recipes.")] = None) -> None:
    """Write the recipe TASK in this folder, with its code and any sample rows."""
    if task is None:
        width = max(map(len, STARTERS))
        typer.echo("\n".join(f"{name:<{width}}  {summary(name)}" for name in STARTERS))
        return
    with _report_errors():
        written = write_starter(task, Path())
    typer.echo(f"Wrote {', '.join(map(str, written.recipes + written.code))}")
    if written.samples:
        typer.echo(f"Wrote sample data, to replace with your own: {', '.join(map(str, written.samples))}")
    if written.own_data:
        typer.echo(f"Wrote no sample data, because {written.own_data[0]} exists already")
    typer.echo(f"Try it:   grouptune check {written.recipes[0]}")
    typer.echo(f"Train it: grouptune train {' '.join(map(str, written.recipes))}")


def _split_recipes_and_overrides(arguments: list[str]) -> tuple[list[str], list[str]]:
    overrides = [text for text in arguments if re.match(r"[\w.\s-]+=", text) and not os.path.isfile(text)]
    recipes = [text for text in arguments if text not in overrides]
    if not recipes:
        raise InputError("name a recipe file")
    return recipes, overrides


def _one_recipe(arguments: list[str]) -> tuple[str, list[str]]:
    recipes, overrides = _split_recipes_and_overrides(arguments)
    if len(recipes) > 1:
        raise InputError(f"this command takes one recipe, and {recipes[1]!r} is not of the form key=value")
    return recipes[0], overrides


def _is_first_worker() -> bool:
    return os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        if _is_first_worker() or getattr(record, "is_local", False):  # the others would only repeat the first
            typer.echo(prefix + printable(self.format(record)), err=True)


@contextmanager
def _report_errors() -> Iterator[None]:
    """Print log records, and turn an expected error into one message and an exit status."""
    logger, handler = logging.getLogger("grouptune"), _StderrHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    except (InputError, TrainingError) as error:
        typer.echo(f"error: {printable(str(error))}", err=True)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
    except Interrupted as stop:
        raise typer.Exit(128 + stop.number) from None
    finally:
        logger.removeHandler(handler)
