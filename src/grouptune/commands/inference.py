"""Defines the commands that evaluate a trained model and ask it for answers."""

from collections import deque
from pathlib import Path
from typing import Annotated

import typer

import grouptune
from grouptune.commands.arguments import one_recipe, split_recipes_and_overrides
from grouptune.commands.messages import is_first_worker, report_errors
from grouptune.core.errors import InputError, TrainingError
from grouptune.core.files import to_json
from grouptune.report.terminal import describe_evaluation

app = typer.Typer()

RunArguments = Annotated[list[str], typer.Argument(metavar="RUN [key=value ...]")]


@app.command("eval")
def evaluate(
    arguments: RunArguments,
    as_json: Annotated[bool, typer.Option("--json", help="Print all metrics as one JSON object.")] = False,
    predictions: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A .jsonl or .csv file, in place of one in RUN/predictions.")
    ] = None,
) -> None:
    """Score a run's newest model on held-out rows, and save its predictions.

    RUN is a run folder, its recipe or a checkpoint. Override model.name to score another model.
    """
    with report_errors():
        run, overrides = one_recipe(arguments)
        metrics = grouptune.evaluate(run, *overrides, predictions=predictions)
        if is_first_worker():
            label = "the starting model, not a run: " if "is_starting_model" in metrics else ""
            typer.echo(to_json(metrics) if as_json else label + describe_evaluation(metrics))


@app.command()
def generate(
    arguments: Annotated[list[str], typer.Argument(metavar="RUN ROWS [key=value ...]")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="A .jsonl or .csv file, in place of stdout.")
    ] = None,
) -> None:
    """Answer each row of the file ROWS with a run's model and prompt template, as JSON lines."""
    with report_errors():
        paths, overrides = split_recipes_and_overrides(arguments)
        if len(paths) != 2:
            raise InputError("name a run, and then one file of rows")
        from grouptune.training.generation import Answerer
        from grouptune.training.predictions import check_target, write_predictions

        if output:
            check_target(output, paths)
        answers = Answerer(paths[0], overrides).answer_all(paths[1])
        if not is_first_worker():
            deque(answers, maxlen=0)  # it takes its share of the work
        elif output:
            try:
                write_predictions(output, answers)
            except OSError as error:
                raise TrainingError(f"{error.filename or output}: {error.strerror}") from error
        else:
            for record in answers:
                typer.echo(to_json(record))


@app.command()
def chat(
    arguments: RunArguments,
    history: Annotated[
        bool | None,
        typer.Option(
            "--history/--no-history",
            help="Show the model the earlier turns. By default, only if the run has no prompt template.",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Type to a run's model, through the run's prompt template."""
    with report_errors():
        run, overrides = one_recipe(arguments)
        from grouptune.commands.chat import ChatSession, converse

        raise typer.Exit(0 if converse(ChatSession(run, overrides, history)) else 2)
