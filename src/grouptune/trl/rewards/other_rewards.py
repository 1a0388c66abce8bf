"""Penalties that read only the token ids."""

from collections.abc import Callable, Sequence
from typing import Any

from grouptune.core.errors import InputError
from grouptune.rewards.builtin.length import overlong_penalty


def get_repetition_penalty_reward(ngram_size: int = 3, max_penalty: float = -1.0) -> Callable[..., list[float]]:
    """A reward of `max_penalty` times the share of repeated n-grams (Yeo et al., 2025, arXiv:2502.03373)."""
    if max_penalty > 0:
        raise InputError(f"max_penalty must not be positive, and is {max_penalty}")

    def repeated_share(ids: Sequence[int]) -> float:
        ngrams = [tuple(ids[start : start + ngram_size]) for start in range(len(ids) - ngram_size + 1)]
        return (len(ngrams) - len(set(ngrams))) / max(len(ngrams), 1)

    def repetition_penalty_reward(completion_ids: Sequence[Sequence[int]], **kwargs: Any) -> list[float]:
        return [max_penalty * repeated_share(ids) + 0.0 for ids in completion_ids]  # + 0.0 turns -0.0 into 0.0

    return repetition_penalty_reward


def get_soft_overlong_punishment(max_completion_len: int, soft_punish_cache: int) -> Callable[..., list[float]]:
    """A reward that falls from 0 to -1 over the last `soft_punish_cache` tokens before `max_completion_len`."""

    def soft_overlong_punishment_reward(completion_ids: Sequence[Sequence[int]], **kwargs: Any) -> list[float]:
        free = max_completion_len - soft_punish_cache
        return [overlong_penalty(len(ids), free, max_completion_len) for ids in completion_ids]

    return soft_overlong_punishment_reward
