"""Refuses `sampling.max_staleness` in recipes where it would do nothing, or would give wrong numbers."""

from typing import Any

from grouptune.core.errors import InputError
from grouptune.methods.protocol import Method
from grouptune.recipe.settings import Recipe


def check_staleness(recipe: Recipe, method: Method[Any]) -> None:
    """Raise InputError if the recipe allows stale episodes and cannot train on them."""
    rollouts = method.setup.rollouts
    if not (most := recipe.sampling.max_staleness):
        return
    if not (rollouts and recipe.method_spec.needs_rewards):
        problem = "is for GRPO and RLOO, whose losses correct for stale tokens"
    elif not any(task.has_turns for task in rollouts.tasks.values()):
        problem = (
            "needs an environment, tools or an agent, since single turns wait for nothing. "
            "To let a slow reward run during updates, compute it in an environment's step"
        )
    elif most < method.updates:
        problem = f"must be at least {method.updates}, because each batch of answers is trained on for that many steps"
    elif any(task.images.augment for task in recipe.by_task.values()):
        problem = "cannot be combined with images.augment, which changes the pictures from step to step"
    else:
        return
    raise InputError(f"sampling.max_staleness {problem}")
