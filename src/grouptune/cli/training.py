"""The commands that start, try and train a recipe."""

from pathlib import Path
from typing import Annotated

import typer

import grouptune
from grouptune.cli.arguments import one_recipe, split_recipes_and_overrides
from grouptune.cli.messages import report_errors
from grouptune.errors import InputError
from grouptune.recipe.starter import STARTERS, summary, write_starter

app = typer.Typer()


@app.command()
def init(task: Annotated[str | None, typer.Argument(help="Leave it out to list the recipes.")] = None) -> None:
    """Write the recipe TASK in this folder, with its code and any sample rows."""
    if task is None:
        width = max(map(len, STARTERS))
        typer.echo("\n".join(f"{name:<{width}}  {summary(name)}" for name in STARTERS))
        return
    with report_errors():
        written = write_starter(task, Path())
    typer.echo(f"Wrote {', '.join(map(str, written.recipes + written.code))}")
    if written.samples:
        typer.echo(f"Wrote sample data, to replace with your own: {', '.join(map(str, written.samples))}")
    if written.own_data:
        typer.echo(f"Wrote no sample data, because {written.own_data[0]} exists already")
    typer.echo(f"Try it:   grouptune check {written.recipes[0]}")
    typer.echo(f"Train it: grouptune train {' '.join(map(str, written.recipes))}")


@app.command()
def check(
    arguments: Annotated[list[str], typer.Argument(metavar="RECIPE.toml [key=value ...]")],
    answers: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Score the column 'completion' of this file, with no model.")
    ] = None,
) -> None:
    """Sample a few groups, diagnose them, and estimate time and memory. Nothing is trained or written."""
    from grouptune.recipe.loading import load_recipe

    with report_errors():
        recipe = load_recipe(*one_recipe(arguments))
        from grouptune.training.check import check_recipe, score_answers

        typer.echo(score_answers(recipe, answers) if answers else check_recipe(recipe))


@app.command()
def train(arguments: Annotated[list[str], typer.Argument(metavar="RECIPE.toml... [key=value ...]")]) -> None:
    """Run recipes in order. The same command resumes a run that was stopped."""
    from grouptune.recipe.loading import load_recipe

    with report_errors():
        recipes, overrides = split_recipes_and_overrides(arguments)
        loaded = [load_recipe(recipe, overrides) for recipe in recipes]  # find typos before any work
        if len({settings.output_dir for settings in loaded}) < len(loaded):
            raise InputError("each recipe needs an output_dir of its own")
        from grouptune.training.recipe_names import check_names

        for settings in loaded:
            check_names(settings)
        for recipe in recipes:
            grouptune.train(recipe, *overrides)
