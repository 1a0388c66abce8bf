"""The built-in reward `length`, which is DAPO's penalty for long answers (Yu et al., 2025, arXiv:2503.14476)."""

from grouptune.core.episodes import Answer
from grouptune.rewards.protocol import BuiltIn, Context, RewardSetup, built_in


def overlong_penalty(length: int, free: int, limit: int) -> float:
    """Return 0 for an answer of up to `free` tokens, and a penalty that falls evenly to -1 at `limit` tokens."""
    if length <= free:
        return 0.0
    return -1.0 if length >= limit else (free - length) / (limit - free)


@built_in("length", "free_tokens")
class LengthReward(BuiltIn):
    """Penalise long answers: 0 up to `free_tokens`, falling evenly to -1 at `sampling.max_tokens`."""

    def __init__(self, setup: RewardSetup) -> None:
        super().__init__(setup)
        self._limit = setup.max_tokens

    def score(self, answer: Answer, context: Context) -> float:
        return overlong_penalty(len(answer.episode.loss_positions), self.settings.free_tokens, self._limit)
