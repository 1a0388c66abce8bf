"""Finds the rows that GRPO cannot use, before the model is loaded."""

import logging
from collections.abc import Mapping

from grouptune.core.episodes import Prompt, label_text
from grouptune.core.errors import InputError, RowError
from grouptune.data.layouts.examples import Examples
from grouptune.recipe.settings import Recipe
from grouptune.rewards.builtin.boxes import BoxReward
from grouptune.rewards.builtin.label import LabelReward
from grouptune.rewards.builtin.maths import MathReward
from grouptune.rewards.protocol import Reward

log = logging.getLogger(__name__)


def longest_prompt(
    examples: Examples, recipe: Recipe, rewards: Mapping[str, Reward], context_length: int | None
) -> int:
    """Validate every row, raising on the first bad one, and return the longest prompt's length in tokens."""
    table = examples.table
    for name, reward in rewards.items():
        if not isinstance(reward, LabelReward | MathReward):
            continue
        table.require(reward.column, f"the reward {name!r}")
        empty = []
        for index, row in enumerate(table):
            if isinstance(label := row.get(reward.column), list | dict):
                raise InputError(f"{table.place(index)}: {reward.column!r} must be a single value")
            empty += [] if label_text(label) else [index]
        if empty:
            if len(empty) == len(table):
                raise InputError(f"{table.name}: the column {reward.column!r} is empty in every row")
            log.warning(
                f"The reward {name!r} will not score {len(empty)} rows with an empty {reward.column!r}, "
                f"the first at {table.place(empty[0])}."
            )
    longest = 0
    for index in table.indices():
        if recipe.environment and recipe.environment.use:
            examples.check(index)
            continue
        check_prompt(prompt := examples.prompt(index), recipe, rewards, context_length)
        longest = max(longest, len(prompt.tokens))
    return longest


def check_prompt(prompt: Prompt, recipe: Recipe, rewards: Mapping[str, Reward], context_length: int | None) -> None:
    """Refuse a prompt that is too long, or whose gold boxes a reward cannot score."""
    for reward in rewards.values():
        if isinstance(reward, BoxReward):
            reward.check(prompt)
    limits = {"data.max_length": recipe.data.max_length, "the model's context": context_length and context_length - 1}
    for name, limit in limits.items():
        if limit and len(prompt.tokens) > limit:
            raise RowError(f"{prompt.place}: the prompt has {len(prompt.tokens)} tokens; {name} allows {limit}")
