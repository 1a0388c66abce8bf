"""Run a recipe's rewards on a batch of answers, and contain their failures."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from grouptune.episodes import Answer
from grouptune.errors import InputError, TrainingError
from grouptune.redaction import redacted, warn_redacted
from grouptune.rewards.protocol import Context, Reward

log = logging.getLogger(__name__)

MAX_FAILED_BATCHES = 3


@dataclass(frozen=True)
class Scores:
    values: Tensor  # [answers, rewards], float64; NaN where a reward did not apply or failed
    failed: Tensor  # the same shape: where it raised
    context: Context

    @property
    def usable(self) -> Tensor:
        """`values`, all NaN for an answer on which any reward raised. Omitting just that reward would count it as 0."""
        return self.values.masked_fill(self.failed.any(-1, keepdim=True), torch.nan)


class RewardRunner:
    def __init__(self, rewards: Mapping[str, Reward], tolerate_first_failure: bool = False) -> None:
        """`tolerate_first_failure` is for one rank of many, which sees too few answers to give up on a first batch."""
        self.rewards = rewards
        self._reported: set[str] = set()
        self._failed_batches: dict[str, int] = dict.fromkeys(rewards if tolerate_first_failure else (), 0)  # in a row

    def score(self, answers: Sequence[Answer], trainer_state: Any = None) -> Scores:
        """Run every reward on `answers`. An episode whose environment failed is passed to none, and scores NaN."""
        context, shape = Context(trainer_state), (len(answers), len(self.rewards))
        values, failed = torch.full(shape, math.nan, dtype=torch.float64), torch.zeros(shape, dtype=torch.bool)
        whole = [index for index, answer in enumerate(answers) if not answer.has_failed]
        if whole and self.rewards:
            values[whole], failed[whole] = self._score([answers[index] for index in whole], context)
        for name, column in list(context.columns.items()):
            if len(column) == len(whole):
                logged = iter(column)
                context.columns[name] = [None if answer.has_failed else next(logged) for answer in answers]
        return Scores(values, failed, context)

    def _score(self, answers: Sequence[Answer], context: Context) -> tuple[Tensor, Tensor]:
        waiting = [name for name, reward in self.rewards.items() if getattr(reward, "is_async", False)]
        with ThreadPoolExecutor(len(waiting) or 1) as pool:  # async rewards wait at the same time
            started = {name: pool.submit(self._run, name, answers, context) for name in waiting}
            done = {name: self._run(name, answers, context) for name in self.rewards if name not in started}
            results = [started[name].result() if name in started else done[name] for name in self.rewards]
        for name, result in zip(self.rewards, results, strict=True):
            self._track_failures(name, answers, result)
        failed = torch.tensor([[isinstance(item, Exception) for item in result] for result in results])
        values = [[math.nan if isinstance(item, Exception) else item for item in result] for result in results]
        return torch.tensor(values, dtype=torch.float64).T, failed.T

    def _run(self, name: str, answers: Sequence[Answer], context: Context) -> Sequence[float | Exception]:
        try:
            result = self.rewards[name](answers, context)
        except Exception as error:
            if len(answers) == 1:
                return [error]
            failure = error
        else:
            return _validate_scores(name, result, answers)
        # Narrow it down: to groups first, because a reward may compare the answers to one prompt.
        groups = [list(group) for _, group in groupby(answers, key=lambda answer: id(answer.prompt))]
        parts = groups if len(groups) > 1 else [[answer] for answer in answers]
        items = [item for part in parts for item in self._run(name, part, Context(context.trainer_state))]
        if not any(isinstance(item, Exception) for item in items) and f"{name} retried" not in self._reported:
            self._reported.add(f"{name} retried")
            warn_redacted(log, f"Reward {name!r} raised on a batch, and worked when called on its parts:", failure)
        return items

    def _track_failures(self, name: str, answers: Sequence[Answer], result: Sequence[float | Exception]) -> None:
        errors = [(a, item) for a, item in zip(answers, result, strict=True) if isinstance(item, Exception)]
        if errors and name not in self._reported:
            self._reported.add(name)
            answer, error = errors[0]
            warn_redacted(
                log,
                f"Reward {name!r} raised on an answer to {answer.prompt.place}. Such answers are left "
                f"unscored and counted in rewards/{name}/errors. The first traceback:",
                error,
            )
        # A reward that has never worked gets no second chance.
        failed = self._failed_batches.get(name, MAX_FAILED_BATCHES) + 1 if len(errors) == len(answers) else 0
        self._failed_batches[name] = failed
        if failed >= MAX_FAILED_BATCHES:
            cause = redacted(repr(errors[0][1]))
            raise TrainingError(f"Reward {name!r} raised on every answer, so nothing can be learned: {cause}")


def _validate_scores(name: str, result: Any, answers: Sequence[Answer]) -> list[float]:
    is_list = (
        isinstance(result, Iterable) and not isinstance(result, str | Mapping) and getattr(result, "ndim", None) != 0
    )
    values = list(result) if is_list else None
    if values is None or len(values) != len(answers):
        got = f"{result!r:.60}" if values is None else f"{len(values)} values"
        raise InputError(
            f"reward {name!r} returned {got} for {len(answers)} answers, starting at {answers[0].prompt.place}. "
            "It must return a list with one number, or None, for each completion."
        )
    return [_validate_score(name, value, answer) for value, answer in zip(values, answers, strict=True)]


def _validate_score(name: str, value: Any, answer: Answer) -> float:
    try:
        if not isinstance(value, str) and not math.isinf(number := math.nan if value is None else float(value)):
            return number
    except (TypeError, ValueError, RuntimeError):
        pass
    raise InputError(f"reward {name!r} gave {value!r:.60} for {answer.prompt.place}, not a finite number or None")
