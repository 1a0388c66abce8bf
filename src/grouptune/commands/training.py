"""Defines the commands that start, try and train a recipe."""

from pathlib import Path
from typing import Annotated

import typer

from grouptune.commands.arguments import one_recipe, split_recipes_and_overrides
from grouptune.commands.console import is_first_worker
from grouptune.core.errors import TrainingError
from grouptune.core.state import STATE_FILE
from grouptune.recipe.starter import STARTERS, summary, write_starter

app = typer.Typer()


@app.command()
def init(task: Annotated[str | None, typer.Argument(help="Leave it out to list the recipes.")] = None) -> None:
    """Write the recipe TASK in this folder, with its code and any sample rows."""
    if task is None:
        width = max(map(len, STARTERS))
        typer.echo("\n".join(f"{name:<{width}}  {summary(name)}" for name in STARTERS))
        return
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
    arguments: Annotated[list[str], typer.Argument(metavar="RECIPE [key=value ...]")],
    answers: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Score the column 'completion' of this file, with no model.")
    ] = None,
) -> None:
    """Sample a few groups, diagnose them, and estimate time and memory. Nothing is trained or written."""
    from grouptune.training.recipes import open_recipe

    recipe = open_recipe(*one_recipe(arguments))
    from grouptune.commands.check_view import describe_check, describe_scored_answers
    from grouptune.training.checking.dry_run import check_recipe
    from grouptune.training.checking.written_answers import score_answers

    if answers:
        typer.echo(describe_scored_answers(score_answers(recipe, answers)))
    else:
        typer.echo(describe_check(check_recipe(recipe), recipe))


@app.command()
def train(arguments: Annotated[list[str], typer.Argument(metavar="RECIPE... [key=value ...]")]) -> None:
    """Run recipes in order. The same command, or `train RUN` with the run's folder, resumes a run that was stopped."""
    from grouptune.training.recipes import open_recipe, start_of_paths

    sources, overrides = split_recipes_and_overrides(arguments)
    recipes = [open_recipe(source, overrides) for source in sources]  # find typos before torch is imported
    from grouptune.training.api import train
    from grouptune.training.stages import PlannedRun, check_stages

    if len(sources) > 1:
        check_stages(list(map(PlannedRun, sources, recipes, map(start_of_paths, sources))))
    for source in sources:
        train(source, *overrides)  # it is read again, since a name that was a hub id may now be a folder


@app.command()
def sweep(arguments: Annotated[list[str], typer.Argument(metavar="RECIPE key=a,b... [key=value ...]")]) -> None:
    """Train RECIPE with each combination of the listed values, and rank the runs. The same command resumes."""
    from grouptune.report.ranking import describe_ranking
    from grouptune.training.recipes import open_sweep

    recipes = open_sweep(*one_recipe(arguments))
    from grouptune.training.stages import run_sweep

    failed, runs = run_sweep(recipes), [Path(recipe.output_dir) for recipe in recipes]
    if is_first_worker():
        typer.echo(describe_ranking([run for run in runs if (run / STATE_FILE).is_file()]))
    if failed:
        raise TrainingError(f"{len(failed)} of {len(recipes)} runs failed: {'; '.join(failed)}")
