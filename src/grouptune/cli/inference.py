"""The commands that use a trained model."""

from typing import Annotated

import typer

import grouptune
from grouptune.cli.arguments import one_recipe
from grouptune.cli.messages import is_first_worker, report_errors
from grouptune.report.terminal import describe_evaluation
from grouptune.runlog.files import to_json

app = typer.Typer()


@app.command("eval")
def evaluate(
    arguments: Annotated[list[str], typer.Argument(metavar="RECIPE.toml [key=value ...]")],
    as_json: Annotated[bool, typer.Option("--json", help="Print all metrics as one JSON object.")] = False,
) -> None:
    """Score a run's newest model on held-out rows. Override model.name to score another model."""
    from grouptune.recipe.loading import load_recipe

    with report_errors():
        recipe, overrides = one_recipe(arguments)
        load_recipe(recipe, overrides)
        metrics = grouptune.evaluate(recipe, *overrides)
        if is_first_worker():
            typer.echo(to_json(metrics) if as_json else describe_evaluation(metrics))
