"""Defines the commands that diagnose a run, and evaluate, compare, query or export its model."""

from collections import deque
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import grouptune
from grouptune.commands.arguments import one_recipe, split_recipes_and_overrides
from grouptune.commands.console import is_first_worker
from grouptune.core.errors import InputError, TrainingError
from grouptune.core.files import to_json
from grouptune.report.terminal import describe_evaluation

app = typer.Typer()

RunArguments = Annotated[list[str], typer.Argument(metavar="RUN [key=value ...]")]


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
    """Say why a run is not learning. PATH is a run folder, a checkpoint, a log, or - for standard input.

    A log is a trainer_state.json, a saved console of TRL or verl, the JSON lines of LlamaFactory or ms-swift, a CSV
    export from W&B, or TensorBoard's event files.
    """
    from grouptune.report.command import run_doctor

    raise typer.Exit(run_doctor(paths, as_json, html, fail_on and fail_on.value))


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
    run, overrides = one_recipe(arguments)
    metrics = grouptune.evaluate(run, *overrides, predictions=predictions)
    if is_first_worker():
        label = "the starting model, not a run: " if "is_starting_model" in metrics else ""
        typer.echo(to_json(metrics) if as_json else label + describe_evaluation(metrics))


@app.command()
def compare(
    arguments: Annotated[list[str], typer.Argument(metavar="[A] B [key=value ...]")],
    by: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="Also split the rows by this column.")] = None,
    recipe: Annotated[str | None, typer.Option(metavar="FILE", help="Score with this recipe, in place of B's.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print all differences as one JSON object.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the page here, in place of RUN/predictions.")
    ] = None,
) -> None:
    """Score two models on the same held-out rows, and give B minus A with its interval.

    A and B are runs, checkpoints or models. Without A, the run B is compared with the model that it started from.
    """
    models, overrides = split_recipes_and_overrides(arguments)
    if len(models) > 2:
        raise InputError(f"this command takes two models, and {models[2]!r} is not of the form key=value")
    from grouptune.report.paired_views import as_dict, describe_comparison
    from grouptune.training.inference.comparison import compare_models

    comparison = compare_models(models, recipe, overrides, by or (), html)
    if is_first_worker():
        typer.echo(to_json(as_dict(comparison)) if as_json else describe_comparison(comparison))


@app.command()
def generate(
    arguments: Annotated[list[str], typer.Argument(metavar="RUN ROWS [key=value ...]")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="A .jsonl or .csv file, in place of stdout.")
    ] = None,
) -> None:
    """Answer each row of the file ROWS with a run's model and prompt template, as JSON lines."""
    paths, overrides = split_recipes_and_overrides(arguments)
    if len(paths) != 2:
        raise InputError("name a run, and then one file of rows")
    from grouptune.training.inference.generation import Answerer
    from grouptune.training.inference.predictions import check_target, write_predictions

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
    run, overrides = one_recipe(arguments)
    from grouptune.commands.chat import ChatSession, converse

    raise typer.Exit(0 if converse(ChatSession(run, overrides, history)) else 2)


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
    grouptune.export(
        run, folder, trust_remote_code=trusted, dtype=dtype, gguf=gguf, push_to_hub=push_to_hub, public=public
    )
