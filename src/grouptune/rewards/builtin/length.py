"""The built-in reward `length`."""

from collections.abc import Sequence

from grouptune.core.episodes import Answer
from grouptune.rewards.protocol import Context, Reward, Setup, built_in


def overlong_penalty(length: int, free: int, limit: int) -> float:
    """0 up to `free` tokens, falling to -1 at `limit` (DAPO: Yu et al., 2025, arXiv:2503.14476)."""
    if length <= free:
        return 0.0
    return -1.0 if length >= limit else (free - length) / (limit - free)


class LengthReward(Reward):
    def __init__(self, free: int, limit: int) -> None:
        self._free, self._limit = free, limit

    def __call__(self, answers: Sequence[Answer], context: Context) -> list[float]:
        return [overlong_penalty(len(answer.episode.loss_positions), self._free, self._limit) for answer in answers]


@built_in("length", "free_tokens")
def _length(setup: Setup) -> Reward:
    return LengthReward(setup.settings.free_tokens, setup.max_tokens)
