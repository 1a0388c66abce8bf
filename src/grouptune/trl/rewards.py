"""Provides the ready-made reward functions of `trl.rewards`, with the same scores."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from grouptune.core.episodes import Chat
from grouptune.core.errors import InputError
from grouptune.rewards.builtin.length import overlong_penalty
from grouptune.rewards.builtin.maths import Grade, Grader

__all__ = [
    "accuracy_reward",
    "get_cosine_scaled_reward",
    "get_repetition_penalty_reward",
    "get_soft_overlong_punishment",
    "reasoning_accuracy_reward",
    "think_format_reward",
]

Scores = list[float | None]

_grader = Grader(seconds=5.0)


def accuracy_reward(
    completions: Sequence[Chat], solution: Sequence[str], log_extra: Callable[..., None] | None = None, **kwargs: Any
) -> Scores:
    """Score 1 for each answer that equals its `solution` by math-verify, else 0, or None if that cannot be parsed."""
    return _scores("accuracy_reward", _texts(completions), solution, log_extra=log_extra, **kwargs)


def reasoning_accuracy_reward(
    completions: Sequence[Chat],
    solution: Sequence[str],
    reasoning_delimiters: Sequence[str] | None = None,
    log_extra: Callable[..., None] | None = None,
    **kwargs: Any,
) -> Scores:
    """Score as `accuracy_reward` does, on the text after the reasoning. Reasoning that never ends scores 0."""
    ends = ["</think>"] if reasoning_delimiters is None else reasoning_delimiters
    finals = [next((text.rpartition(end)[2] for end in ends if end in text), None) for text in _texts(completions)]
    return _scores("reasoning_accuracy_reward", finals, solution, log_extra=log_extra, **kwargs)


def get_cosine_scaled_reward(
    max_len: int,
    min_value_wrong: float = -1.0,
    max_value_wrong: float = -0.5,
    min_value_correct: float = 0.5,
    max_value_correct: float = 1.0,
) -> Callable[..., Scores]:
    """Return an accuracy reward that is scaled by the answer's length (Yeo et al., 2025, arXiv:2502.03373).

    Right answers earn more when short, and wrong ones lose less when long.
    """

    def scaled(correct: float, length: int) -> float:
        short, long = (max_value_correct, min_value_correct) if correct else (min_value_wrong, max_value_wrong)
        return long + (short - long) * math.cos(min(length / max_len, 1) * math.pi / 2) ** 2

    def cosine_scaled_reward(
        completions: Sequence[Chat], solution: Sequence[str], completion_ids: Sequence[Sequence[int]], **kwargs: Any
    ) -> Scores:
        graded = zip(accuracy_reward(completions, solution), completion_ids, strict=True)
        return [None if correct is None else scaled(correct, len(ids)) for correct, ids in graded]

    return cosine_scaled_reward


def _texts(completions: Sequence[Chat]) -> list[str]:
    return [completion[0]["content"] for completion in completions]


def _scores(name: str, texts: Sequence[str | None], golds: Sequence[str], /, **others: Any) -> Scores:
    """Grade each text against its gold answer, and log the details through the script's reward loggers, if any."""
    grades = [
        Grade(0.0) if text is None else _grader.grade(str(gold), text, as_trl=True)
        for text, gold in zip(texts, golds, strict=True)
    ]
    if log_metric := others.get("log_metric"):
        log_metric(f"rewards/{name}/timeouts", sum(grade.timed_out for grade in grades))
    if log_extra := others.get("log_extra"):
        log_extra("solution", list(golds))
        log_extra("gold_parsed", [grade.gold for grade in grades])
        log_extra("answer_parsed", [grade.answer for grade in grades])
    return [grade.correct for grade in grades]


def think_format_reward(completions: Sequence[Chat], lead_ins: Sequence[str] = (), **kwargs: Any) -> list[float]:
    """Score 1 if an answer starts with its only <think> and closes it, else 0. One that ends the prompt counts."""
    whole = [start + text for start, text in zip(lead_ins or [""] * len(completions), _texts(completions), strict=True)]
    return [float(text.rfind("<think>") == 0 and "</think>" in text) for text in whole]


def get_repetition_penalty_reward(ngram_size: int = 3, max_penalty: float = -1.0) -> Callable[..., list[float]]:
    """Return a reward of `max_penalty` times an answer's share of repeated n-grams (arXiv:2502.03373)."""
    if max_penalty > 0:
        raise InputError(f"max_penalty must not be positive, and is {max_penalty}")

    def repeated_share(ids: Sequence[int]) -> float:
        ngrams = [tuple(ids[start : start + ngram_size]) for start in range(len(ids) - ngram_size + 1)]
        return (len(ngrams) - len(set(ngrams))) / max(len(ngrams), 1)

    def repetition_penalty_reward(completion_ids: Sequence[Sequence[int]], **kwargs: Any) -> list[float]:
        return [max_penalty * repeated_share(ids) + 0.0 for ids in completion_ids]  # + 0.0 turns -0.0 into 0.0

    return repetition_penalty_reward


def get_soft_overlong_punishment(max_completion_len: int, soft_punish_cache: int) -> Callable[..., list[float]]:
    """Return a reward that falls from 0 to -1 over the last `soft_punish_cache` tokens that an answer may have."""

    def soft_overlong_punishment_reward(completion_ids: Sequence[Sequence[int]], **kwargs: Any) -> list[float]:
        free = max_completion_len - soft_punish_cache
        return [overlong_penalty(len(ids), free, max_completion_len) for ids in completion_ids]

    return soft_overlong_punishment_reward
