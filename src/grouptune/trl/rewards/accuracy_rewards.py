"""Whether an answer equals the `solution` column, with math-verify reading both as it does in TRL."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from grouptune.core.episodes import Chat
from grouptune.rewards.builtin.maths import Grade, Grader

Scores = list[float | None]

_grader = Grader(seconds=5.0)


def accuracy_reward(
    completions: Sequence[Chat], solution: Sequence[str], log_extra: Callable[..., None] | None = None, **kwargs: Any
) -> Scores:
    """1 for each completion that equals its solution and 0 otherwise, or None where the solution cannot be parsed."""
    return _scores(
        "accuracy_reward", [completion[0]["content"] for completion in completions], solution, log_extra, kwargs
    )


def reasoning_accuracy_reward(
    completions: Sequence[Chat],
    solution: Sequence[str],
    reasoning_delimiters: Sequence[str] | None = None,
    log_extra: Callable[..., None] | None = None,
    **kwargs: Any,
) -> Scores:
    """`accuracy_reward` on the text after the reasoning. An answer that never ends its reasoning gets 0."""
    ends = ["</think>"] if reasoning_delimiters is None else reasoning_delimiters
    texts = (completion[0]["content"] for completion in completions)
    finals = [next((text.rpartition(end)[2] for end in ends if end in text), None) for text in texts]
    return _scores("reasoning_accuracy_reward", finals, solution, log_extra, kwargs)


def get_cosine_scaled_reward(
    max_len: int,
    min_value_wrong: float = -1.0,
    max_value_wrong: float = -0.5,
    min_value_correct: float = 0.5,
    max_value_correct: float = 1.0,
) -> Callable[..., Scores]:
    """An accuracy reward scaled by length (Yeo et al., 2025, arXiv:2502.03373).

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


def _scores(
    name: str,
    texts: Sequence[str | None],
    golds: Sequence[str],
    log_extra: Callable[..., None] | None,
    others: dict[str, Any],
) -> Scores:
    grades = [
        Grade(0.0) if text is None else _grader.grade(str(gold), text, as_trl=True)
        for text, gold in zip(texts, golds, strict=True)
    ]
    if log_metric := others.get("log_metric"):
        log_metric(f"rewards/{name}/timeouts", sum(grade.timed_out for grade in grades))
    if log_extra:
        log_extra("solution", list(golds))
        log_extra("gold_parsed", [grade.gold for grade in grades])
        log_extra("answer_parsed", [grade.answer for grade in grades])
    return [grade.correct for grade in grades]
