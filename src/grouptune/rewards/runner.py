"""Run a recipe's rewards on a batch of answers, and contain their failures."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from grouptune.core import interrupts
from grouptune.core.episodes import Answer
from grouptune.core.errors import Outage
from grouptune.core.redaction import redacted, warn_redacted
from grouptune.rewards.calls import Calls, Outcome
from grouptune.rewards.functions import FunctionReward
from grouptune.rewards.protocol import Context, Reward
from grouptune.usercode.threads import in_background

log = logging.getLogger(__name__)

MAX_FAILED_BATCHES = 3
OUTAGE_PAUSES = (1, 2, 4, 8)  # seconds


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
        self._known_good: dict[str, list[Answer]] = {}  # a group that each reward has scored

    def score(self, answers: Sequence[Answer], trainer_state: Any = None) -> Scores:
        """Run every reward on `answers`. An episode whose environment failed is passed to none, and scores NaN."""
        context, shape = Context(trainer_state), (len(answers), len(self.rewards))
        values, failed = torch.full(shape, math.nan, dtype=torch.float64), torch.zeros(shape, dtype=torch.bool)
        whole = [index for index, answer in enumerate(answers) if not answer.has_failed]
        if whole and self.rewards:
            with interrupts.Abortable():
                values[whole], failed[whole] = self._score([answers[index] for index in whole], context)
        for name, column in list(context.columns.items()):
            if len(column) == len(whole):
                logged = iter(column)
                context.columns[name] = [None if answer.has_failed else next(logged) for answer in answers]
        return Scores(values, failed, context)

    def _score(self, answers: Sequence[Answer], context: Context) -> tuple[Tensor, Tensor]:
        run = partial(self._run, answers=answers, trainer_state=context.trainer_state)
        waiting = [name for name, reward in self.rewards.items() if getattr(reward, "is_async", False)]
        started = {name: in_background(partial(run, name)) for name in waiting}  # these wait at the same time
        done = {name: run(name) for name in self.rewards if name not in started}
        results = []
        for name in self.rewards:
            result, logged = started[name].result() if name in started else done[name]
            for metric, numbers in logged.metrics.items():
                context.metrics.setdefault(metric, []).extend(numbers)
            for column, cells in logged.columns.items():
                context.columns.setdefault(column, []).extend(cells)
            results.append(result)
        interrupts.check()  # a reward may have caught it, and returned a made-up score
        for name, result in zip(self.rewards, results, strict=True):
            self._track_failures(name, answers, result)
        failed = torch.tensor([[isinstance(item, Exception) for item in result] for result in results])
        values = [[math.nan if isinstance(item, Exception) else item for item in result] for result in results]
        return torch.tensor(values, dtype=torch.float64).T, failed.T

    def _run(self, name: str, answers: Sequence[Answer], trainer_state: Any) -> tuple[list[Outcome], Context]:
        reward = self.rewards[name]
        result = (calls := Calls(name, reward, answers, trainer_state)).run()
        if _only_failures(result) and self._waited_for_outage(name, trainer_state):
            result = (calls := Calls(name, reward, answers, trainer_state)).run()
        if calls.batch_error and not any(isinstance(item, Exception) for item in result):
            advice = " If it scores each answer by itself, per_answer = true repeats only the call that failed."
            text = f"Reward {name!r} raised on a batch, and worked when called on its parts."
            self._warn_once(f"{name} retried", text + advice * isinstance(reward, FunctionReward), calls.batch_error)
        return result, calls.context

    def _waited_for_outage(self, name: str, trainer_state: Any) -> bool:
        """After a whole batch has failed: False if the answers are at fault, and True once the reward works again.

        A group that it has scored before tells which. Raises Outage if that keeps failing, so that no step is spent.
        """
        if not (group := self._known_good.get(name)):
            return False
        for tries, pause in enumerate((0, *OUTAGE_PAUSES)):
            time.sleep(pause)
            if not _only_failures(result := Calls(name, self.rewards[name], group, trainer_state).probe()):
                return tries > 0
            self._warn_once(f"{name} is down", f"Waiting, because the reward {name!r} fails on every answer.")
        raise Outage(f"Reward {name!r} now fails on every answer, even those it has scored: {_cause(result)}")

    def _track_failures(self, name: str, answers: Sequence[Answer], result: Sequence[Outcome]) -> None:
        pairs = list(zip(answers, result, strict=True))
        if errors := [(answer, item) for answer, item in pairs if isinstance(item, Exception)]:
            answer, error = errors[0]
            self._warn_once(
                name,
                f"Reward {name!r} raised on an answer to {answer.prompt.place}. Such answers are left "
                f"unscored and counted in rewards/{name}/errors. The first traceback:",
                error,
            )
        for _, members in groupby(pairs, key=lambda pair: id(pair[0].prompt)):
            group, items = zip(*members, strict=True)
            has_environment = group[0].conversation and group[0].conversation.environment is not None  # soon closed
            if not has_environment and all(isinstance(item, float) and not math.isnan(item) for item in items):
                self._known_good[name] = list(group)
                break
        # A reward that has never worked gets no second chance, unless it has declined some of the answers.
        earlier = self._failed_batches.get(name, MAX_FAILED_BATCHES if len(errors) == len(answers) else 0)
        failed = self._failed_batches[name] = earlier + 1 if _only_failures(result) else 0
        if failed >= MAX_FAILED_BATCHES:
            raise Outage(f"Reward {name!r} raised on every answer, so nothing can be learned: {_cause(result)}")

    def _warn_once(self, key: str, text: str, error: Exception | None = None) -> None:
        if key not in self._reported:
            self._reported.add(key)
            warn_redacted(log, text, error)


def _only_failures(result: Sequence[Outcome]) -> bool:
    """True if the reward has failed, and given no number. It may not have applied to some of the answers."""
    numbers = [item for item in result if not isinstance(item, Exception)]
    return len(numbers) < len(result) and all(map(math.isnan, numbers))


def _cause(result: Sequence[Outcome]) -> str:
    error = next(item for item in result if isinstance(item, Exception))
    return f"{redacted(repr(error)):.1000}"
