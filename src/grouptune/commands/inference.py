"""The commands that use a trained model."""

import importlib
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

import grouptune
from grouptune.commands.arguments import one_recipe, split_recipes_and_overrides
from grouptune.commands.messages import is_first_worker, report_errors
from grouptune.core.errors import InputError, TrainingError
from grouptune.core.files import to_json
from grouptune.report.terminal import describe_evaluation, printable

app = typer.Typer()

RunArguments = Annotated[list[str], typer.Argument(metavar="RUN [key=value ...]")]
CLEAR, QUIT = "/clear", ("/exit", "/quit")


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
        from grouptune.training.generation import Writer
        from grouptune.training.predictions import check_target, write_predictions

        if output:
            check_target(output, paths)
        answers = Writer(paths[0], overrides).answer_file(Path(paths[1]))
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
        from grouptune.core.samples import prompt_text
        from grouptune.training.chat import ChatSession

        session, has_failed = ChatSession(run, overrides, history), False
        if sys.stdin.isatty():
            with suppress(ImportError):  # Windows has none
                importlib.import_module("readline")  # which gives `input` its editing keys
            memory = f"{CLEAR} starts anew" if session.keeps_history else "Each message stands alone"
            typer.echo(f"{memory}. A line that ends in \\ goes on in the next. Ctrl-D ends.", err=True)
        while (values := _read_values(session.asks_for)) is not None:
            if not values:
                session.clear()
                continue
            try:
                answer = session.reply(values)
            except InputError as error:
                typer.echo(f"error: {printable(str(error))}", err=True)
                has_failed = True
                continue
            if answer.conversation and (calls := answer.conversation.messages[:-1]):
                typer.echo(printable(prompt_text(calls)), err=True)
            typer.echo(printable(answer.prompt.lead_in + answer.text))
            if answer.episode.is_truncated:
                typer.echo("(cut off by sampling.max_tokens, or by the model's context)", err=True)
        raise typer.Exit(2 if has_failed else 0)


def _read_values(names: Sequence[str]) -> dict[str, str] | None:
    """What the user types for each name. Empty if the chat is to start anew, and None at its end."""
    values: dict[str, str] = {}
    while not any(value.strip() for value in values.values()):
        for name in names:
            try:
                values[name] = _read_text(printable(name))
            except EOFError:
                return None
            except UnicodeDecodeError as error:
                raise InputError(f"the input is not {error.encoding} text") from None
            if (word := values[name].strip()) in (CLEAR, *QUIT):
                return {} if word == CLEAR else None
    return values


def _read_text(name: str) -> str:
    lines: list[str] = []
    while not lines or lines[-1].endswith("\\"):
        prompt = "... " if lines else f"{name}> "
        lines.append(input(prompt if sys.stdin.isatty() and sys.stdout.isatty() else "").removesuffix("\r"))
    return "\n".join(line.removesuffix("\\") for line in lines)
