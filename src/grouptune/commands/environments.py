"""Defines the commands that serve an environment and that let a user play one."""

import logging
import os
from typing import TYPE_CHECKING, Annotated

import typer

from grouptune.commands.keyboard import read_text
from grouptune.commands.messages import report_errors
from grouptune.core.errors import InputError
from grouptune.report.terminal import printable

if TYPE_CHECKING:
    from grouptune.recipe.settings import Recipe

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

    with report_errors():
        table = _recipe(environment, settings or []).environment
        assert table is not None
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
    with report_errors():
        recipe = _recipe(environment, settings or [])
        assert recipe.environment is not None
        from grouptune.rollouts.environments.interactive import InteractiveEpisode

        fields = {}
        if recipe.data.train is not None:
            from grouptune.data.sources.loading import load_source
            from grouptune.training.run_context import running

            with running():
                table = load_source(recipe.data_request, "train")
            if row > len(table):
                raise InputError(f"--row is {row}, and {table.name} has {len(table)} rows")
            fields = {**dict.fromkeys(table.columns), **table[row - 1]}
        game = InteractiveEpisode(recipe.environment, recipe.data, lambda text: typer.echo(printable(text)))
        game.play(recipe.environment.eval_seed if seed is None else seed, fields, iter(read_text, None))
        if recipe.rewards:
            typer.echo("The recipe's [[rewards]] are not included. `grouptune check` shows them.")


def _recipe(environment: str, settings: list[str]) -> "Recipe":
    """The recipe that `environment` names, or else one that has nothing but that environment."""
    from grouptune.core.fields import is_address
    from grouptune.recipe.loading import load_recipe
    from grouptune.rollouts.environments.registry import BUILT_IN
    from grouptune.training.recipes import open_recipe

    is_recipe = environment.endswith(".toml") or (environment not in BUILT_IN and os.path.exists(environment))
    if is_recipe and not environment.endswith(".py"):
        if (recipe := open_recipe(environment, settings)).environment is None:
            raise InputError(f"{environment} has no [environment]")
        return recipe
    bare = {"output_dir": ".", "model": {"name": "none"}, "run": {"steps": 1}, "environment": {"use": environment}}
    table = "environment." if is_address(environment) else "environment.kwargs."
    return load_recipe(bare, [text if text.startswith("environment.") else table + text for text in settings])
