"""Defines the commands that serve an environment and that let a user play one."""

import logging
import os
import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from grouptune.commands.console import read_text
from grouptune.core.errors import InputError
from grouptune.report.terminal import printable

if TYPE_CHECKING:
    from grouptune.recipe.settings import Recipe
    from grouptune.rollouts.environments.settings import EnvironmentSettings

app = typer.Typer()
log = logging.getLogger(__name__)

Environment = Annotated[str, typer.Argument(help="A recipe, file.py:Class, or consulting.")]
Settings = Annotated[
    list[str] | None,
    typer.Argument(metavar="[key=value ...]", help="A recipe's overrides, or else the arguments of the class."),
]


@app.command()
def serve(
    environment: Environment,
    settings: Settings = None,
    host: str = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    sessions: Annotated[int, typer.Option(min=1, help="Episodes that may be open at once.")] = 128,
) -> None:
    """Run an environment as an OpenEnv server. Its actions and observations have one field, 'text'."""
    from grouptune.core.fields import is_address
    from grouptune.rollouts.environments.openenv_client import require_openenv
    from grouptune.rollouts.environments.registry import environment_factory
    from grouptune.usercode.calling import Importer

    advice = f". To serve its model: grouptune serve-model {shlex.quote(environment)}"
    table, _ = _open_environment(environment, settings or [], advice)
    make = None if is_address(table.use) else environment_factory(table, Importer(), log.warning)
    if make is None or table.tools:
        raise InputError("only a class without tools can be served, and no address")
    require_openenv()
    from grouptune.rollouts.environments import openenv_server

    openenv_server.serve(make, host, port, sessions)


@app.command()
def play(
    environment: Environment,
    settings: Settings = None,
    seed: Annotated[int | None, typer.Option(min=0, help="By default that of the first evaluation episode.")] = None,
    row: Annotated[int, typer.Option(min=1, help="Of data.train, counting from 1.")] = 1,
) -> None:
    """Play one episode yourself, with no model. Each line is a turn, and one that ends in \\ goes on."""
    table, recipe = _open_environment(environment, settings or [])
    from grouptune.core.libraries import quiet_libraries
    from grouptune.data.settings import DataSettings
    from grouptune.data.sources.loading import load_source
    from grouptune.rollouts.environments.interactive import InteractiveEpisode

    fields = {}
    if recipe and recipe.data.train is not None:
        with quiet_libraries():
            rows = load_source(recipe.data_request, "train")
        if row > len(rows):
            raise InputError(f"--row is {row}, and {rows.name} has {len(rows)} rows")
        fields = {**dict.fromkeys(rows.columns), **rows[row - 1]}
    data = recipe.data if recipe else DataSettings()
    game = InteractiveEpisode(table, data, lambda text: typer.echo(printable(text)))
    game.play(table.eval_seed if seed is None else seed, fields, iter(read_text, None))
    if recipe and recipe.rewards:
        typer.echo("The recipe's [[rewards]] are not included. `grouptune check` shows them.")


def _open_environment(name: str, settings: list[str], advice: str = "") -> "tuple[EnvironmentSettings, Recipe | None]":
    """Return the settings of the environment that a command names, and its recipe if it was named by one.

    `advice` ends the error for a recipe, a run or a model's folder that has no environment.
    """
    from grouptune.core.fields import is_address
    from grouptune.core.validation import validate_settings
    from grouptune.recipe.loading import recipe_values
    from grouptune.rollouts.environments.registry import BUILT_IN
    from grouptune.rollouts.environments.settings import EnvironmentSettings
    from grouptune.training.recipes import open_recipe

    if not name.endswith(".py") and (name.endswith(".toml") or (name not in BUILT_IN and os.path.exists(name))):
        is_model = any(os.path.isfile(os.path.join(name, file)) for file in ("config.json", "adapter_config.json"))
        tasks = {} if is_model else open_recipe(name, settings).by_task
        found = {task: (own.environment, own) for task, own in tasks.items() if own.environment}
        if not found:
            raise InputError(f"{name} has no [environment]{advice}")
        if len(found) > 1:
            raise InputError(f"several tasks of {name} have an environment. Choose with task=NAME: {', '.join(found)}")
        return next(iter(found.values()))
    table = "environment." if is_address(name) else "environment.kwargs."
    overrides = [text if text.startswith("environment.") else table + text for text in settings]
    values = recipe_values({"environment": {"use": name}}, overrides)["environment"]
    return validate_settings(EnvironmentSettings, values, "environment"), None
