"""Opens what a user passes as a recipe: a TOML file, a mapping or a run's folder. This does not import torch."""

import logging
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from grouptune.core.errors import InputError
from grouptune.recipe.loading import (
    Override,
    RecipeSource,
    build_recipe,
    load_recipe,
    paths_start,
    recipe_values,
    unset_values,
)
from grouptune.recipe.settings import Recipe
from grouptune.recipe.sweeps import sweep_recipes
from grouptune.recipe.task_settings import task_tables
from grouptune.runs.folder import has_progress
from grouptune.runs.lineage import replaced_models
from grouptune.runs.record import RECIPE_FILE, SavedRun, named_run

log = logging.getLogger(__name__)


def open_recipe(
    source: RecipeSource, overrides: Sequence[Override] = (), *, runnable: bool = True, defaults: Mapping[str, Any] = {}
) -> Recipe:
    """Return the recipe that `source` names. If its run has begun, keys that it leaves out keep that run's defaults.

    With `runnable` off, a run's recipe may lack what only training needs and could not be saved, such as its rewards.
    `defaults`, by dotted key, are for a run that has not begun.
    """
    if run := named_run(source):
        stored = SavedRun.read(run)
        values = recipe_values(stored.as_written(), [*replaced_models(stored).items(), *overrides])
        stored.require_whole(values, texts_only=not runnable)
    elif not isinstance(source, Mapping) and os.path.isdir(source):
        hint = f" Its run is {Path(source).parent}." if named_run(Path(source).parent) else ""
        raise InputError(f"{source} is neither a recipe nor a run folder, which has a {RECIPE_FILE}.{hint}")
    else:
        values = recipe_values(source, overrides)
    folder = start_of_paths(source)
    if (begun := _begun_run(values.get("output_dir"), folder)) is None:
        return build_recipe(values, source, folder, defaults)
    for key in begun.ignored:
        if values.pop(key, None):
            log.info(f"The recipe's {key} are left out, because this run has never used them.")
    tasks = [task.get("name") for task in task_tables(values)]
    return build_recipe(values, source, folder, begun.defaults_for(tasks))


def open_sweep(source: RecipeSource, overrides: Sequence[str]) -> list[Recipe]:
    """Return the recipes of a sweep. If a default has changed since the sweep began, its new runs get the old one."""
    recipes = sweep_recipes(partial(open_recipe, source), overrides)
    folders = sorted(Path(recipes[0].output_dir).parent.glob("*"))
    if not (begun := next(filter(None, (_begun_run(str(folder), Path()) for folder in folders)), None)):
        return recipes
    today = load_recipe(begun.as_written())
    usual = unset_values(today)
    outdated = {key: value for key, value in begun.defaults.items() if usual.get(key, value) != value}
    if outdated.get("optimizer.learning_rate") == today.method_spec.learning_rates[1]:
        # That run continued an adapter, for which this rate is still the default.
        del outdated["optimizer.learning_rate"]
    return sweep_recipes(partial(open_recipe, source, defaults=outdated), overrides)


def start_of_paths(source: RecipeSource) -> Path:
    """Return the base folder for a recipe's relative paths. For a run's folder, that is the working directory."""
    return Path() if named_run(source) else paths_start(source)


def _begun_run(output_dir: Any, folder: Path) -> SavedRun | None:
    run = SavedRun.find(folder / os.path.expanduser(output_dir)) if isinstance(output_dir, str) else None
    return run if run and has_progress(run.path) else None
