"""Build a recipe's method from its declaration, and hand it the tasks and the table of settings that it reads."""

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

from grouptune.core.errors import InputError
from grouptune.data.chat.codec import Codec
from grouptune.engine.parallel.workers import Workers
from grouptune.methods.protocol import Method, Setup, TaskSetup
from grouptune.recipe.settings import Recipe
from grouptune.rollouts.sampled import Rollouts


def build_method(recipe: Recipe, tasks: Sequence[TaskSetup[Any]], codec: Codec, workers: Workers) -> Method[Any]:
    """Make the recipe's method for its tasks. A method that trains on given answers checks every row."""
    spec, sampled = recipe.method_spec, [task.sampled for task in tasks if task.sampled]
    setup = Setup(
        tasks={task.name: task for task in tasks},
        rollouts=Rollouts(sampled) if sampled else None,
        workers=workers,
        rows_per_step=recipe.run.prompts_per_step,
        temperature=recipe.sampling.temperature,
        tokenizer_size=max(codec.tokenizer.get_vocab().values()) + 1,
        diagnostics=recipe.run.diagnostics,
        baselines=recipe.run.baselines,
    )
    method: Method[Any] = resolve_name(spec.implementation)(setup, getattr(recipe, spec.table))
    if recipe.objective.reference_sync_every and not method.uses_reference:
        raise InputError(
            "objective.reference_sync_every (sync_ref_model) moves a copy of the starting model, and this run keeps "
            "none. Set a beta above 0, and leave out ref_model or preference.reference"
        )
    return method
