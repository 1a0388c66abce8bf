"""Find the rows that cannot be answered or scored, before the model is loaded."""

from collections.abc import Mapping
from dataclasses import dataclass

from grouptune.core.episodes import Prompt
from grouptune.core.errors import RowError
from grouptune.data.layouts.examples import Examples
from grouptune.rewards.protocol import Reward


@dataclass(frozen=True)
class PromptCheck:
    """Refuses prompts that are too long, and rows whose gold answers the rewards cannot score."""

    rewards: Mapping[str, Reward]
    max_length: int | None
    context_length: int | None

    def __call__(self, prompt: Prompt) -> None:
        """Raise an error if the prompt is too long, or if a reward cannot score its gold boxes."""
        for reward in self.rewards.values():
            reward.check(prompt)
        context = self.context_length and self.context_length - 1
        for name, limit in {"data.max_length": self.max_length, "the model's context": context}.items():
            if limit and len(prompt.tokens) > limit:
                raise RowError(f"{prompt.place}: the prompt has {len(prompt.tokens)} tokens; {name} allows {limit}")

    def all_rows(self, examples: Examples, has_environment: bool) -> int:
        """Check every row, and return the longest prompt's length. That is 0 if an environment writes the prompts."""
        longest = 0
        for index in examples.table.indices():
            if has_environment:
                examples.check(index)
            else:
                self(prompt := examples.prompt(index))
                longest = max(longest, len(prompt.tokens))
        return longest
