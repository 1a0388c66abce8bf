"""Trains the runs of a sweep, one after the other."""

import gc
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from grouptune.core.errors import InputError, TrainingError
from grouptune.core.state import STATE_FILE
from grouptune.engine.parallel.launchers import launched_world_size
from grouptune.recipe.settings import Recipe
from grouptune.training.recipe_run import run_recipe
from grouptune.training.stages import PlannedRun, check_stages

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Swept:
    """Lists the runs that a sweep made, and those among them that failed."""

    runs: list[Path]  # the folders that have a log
    failed: list[str]  # the names of those that could not go on


def run_sweep(recipes: Sequence[Recipe]) -> Swept:
    """Check all the recipes, and then train each to its end. One that fails does not stop the others."""
    if not all(recipe.has_held_out for recipe in recipes):
        raise InputError("a sweep ranks its runs on held-out rows; set data.eval or data.hold_out")
    stages = [PlannedRun(Path(recipe.output_dir).name, recipe) for recipe in recipes]
    check_stages(stages)
    failed = []
    for number, stage in enumerate(stages, 1):
        log.info(f"Run {number} of {len(stages)}: {stage.name}")
        try:
            run_recipe(stage.recipe)
        except TrainingError as error:
            if launched_world_size() > 1:  # the workers may have stopped at different places
                raise
            log.warning(f"{stage.name} failed: {error}")
            failed.append(stage.name)
        gc.collect()  # the next run's token budget is chosen from the memory that is free
    runs = [Path(recipe.output_dir) for recipe in recipes]
    return Swept([run for run in runs if (run / STATE_FILE).is_file()], failed)
