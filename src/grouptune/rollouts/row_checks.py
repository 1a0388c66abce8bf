"""Find the rows that cannot be answered or scored, before the model is loaded."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from grouptune.core.episodes import Prompt, label_text
from grouptune.core.errors import InputError, RowError
from grouptune.data.layouts.examples import Examples
from grouptune.rewards.builtin.boxes import BoxReward
from grouptune.rewards.builtin.label import LabelReward
from grouptune.rewards.builtin.maths import MathReward
from grouptune.rewards.protocol import Reward

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PromptCheck:
    """Refuses prompts that are too long, and rows whose gold answers the rewards cannot score."""

    rewards: Mapping[str, Reward]
    max_length: int | None
    context_length: int | None

    def __call__(self, prompt: Prompt) -> None:
        """Raise an error if the prompt is too long, or if a reward cannot score its gold boxes."""
        for reward in self.rewards.values():
            if isinstance(reward, BoxReward):
                reward.check(prompt)
        context = self.context_length and self.context_length - 1
        for name, limit in {"data.max_length": self.max_length, "the model's context": context}.items():
            if limit and len(prompt.tokens) > limit:
                raise RowError(f"{prompt.place}: the prompt has {len(prompt.tokens)} tokens; {name} allows {limit}")

    def all_rows(self, examples: Examples, has_environment: bool) -> int:
        """Check every row, and return the longest prompt's length. That is 0 if an environment writes the prompts."""
        _check_gold(examples, self.rewards)
        longest = 0
        for index in examples.table.indices():
            if has_environment:
                examples.check(index)
            else:
                self(prompt := examples.prompt(index))
                longest = max(longest, len(prompt.tokens))
        return longest


def _check_gold(examples: Examples, rewards: Mapping[str, Reward]) -> None:
    """Raise InputError if a `label` or `math` reward has no usable gold column, and warn of empty cells in it."""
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
