"""Call one reward on a batch, and call it again for the answers that it failed on."""

import math
import random
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from grouptune.core import interrupts
from grouptune.core.episodes import Answer
from grouptune.core.errors import RowError
from grouptune.rewards.protocol import Context, Reward
from grouptune.usercode.calling import contained
from grouptune.usercode.threads import CallTimeout, map_concurrently

QUICK_RETRIES = 3  # later ones wait for 1, 2, 4, ... seconds
LONGEST_PAUSE = 30.0
MAX_TIMEOUTS = 8  # in one round of calls. If no call has returned by then, the rest of the round is given up

Outcome = float | Exception  # NaN where the reward does not apply


@dataclass(frozen=True)
class Plan:
    """How a reward is called. A reward may have one as its attribute `plan`."""

    per_answer: bool = False
    concurrency: int = 1
    retries: int = QUICK_RETRIES


class Calls:
    """All calls of one reward for one batch."""

    def __init__(self, name: str, reward: Reward, answers: Sequence[Answer], trainer_state: Any) -> None:
        self._name, self._reward, self._answers = name, reward, answers
        self._plan: Plan = getattr(reward, "plan", Plan())
        self.context = Context(trainer_state)  # what the calls that returned have logged
        self.batch_error: Exception | None = None  # if the call on the whole batch raised
        self._timeouts: list[CallTimeout] = []
        self._has_returned = False

    def probe(self) -> Sequence[Outcome]:
        """The outcome of the first call alone."""
        return self._call(self._parts(list(range(len(self._answers))), 0)[0])

    def run(self) -> list[Outcome]:
        firsts: dict[Any, int] = {}
        sources = [firsts.setdefault(self._identity(index), index) for index in range(len(self._answers))]
        outcomes, waiting = dict[int, Outcome](), list(firsts.values())
        for attempt in range(self._plan.retries + 1):
            if attempt > QUICK_RETRIES:
                time.sleep(min(LONGEST_PAUSE, 2 ** (attempt - QUICK_RETRIES - 1)))
            parts, self._timeouts = self._parts(waiting, attempt), []
            if attempt:  # so that a few answers that hang cannot use up the timeouts of every round
                random.Random(attempt).shuffle(parts)
            for part, results in zip(parts, map_concurrently(self._call, parts, self._plan.concurrency), strict=True):
                outcomes |= zip(part, results, strict=True)
            waiting = [index for index in waiting if isinstance(outcomes[index], Exception)]
            if not waiting or (attempt > 1 and self._only_hangs()):
                break
        for values in self.context.columns.values():
            values[:] = [values[source] for source in sources] if len(values) == len(sources) else values
        return [outcomes[source] for source in sources]

    def _identity(self, index: int) -> Any:
        """Equal for answers that one call can serve."""
        answer = self._answers[index]
        if not self._plan.per_answer or answer.conversation:
            return index
        return answer.prompt.place, answer.text, answer.episode.tokens

    def _parts(self, indices: list[int], attempt: int) -> list[list[int]]:
        """The batch, then groups, because a reward may compare the answers to one prompt, and then single answers."""
        groups = [list(group) for _, group in groupby(indices, key=lambda index: id(self._answers[index].prompt))]
        if self._plan.per_answer or attempt > 1 or (attempt and len(groups[0]) == len(self._answers)):
            return [[index] for index in indices]
        return groups if attempt else [indices]

    def _only_hangs(self) -> bool:
        return len(self._timeouts) >= MAX_TIMEOUTS and not self._has_returned

    def _call(self, part: list[int]) -> Sequence[Outcome]:
        interrupts.check()
        if self._plan.retries and self._only_hangs():
            return [self._timeouts[-1]] * len(part)
        answers, context = [self._answers[index] for index in part], Context(self.context.trainer_state)
        try:
            result = contained(lambda: listed(self._reward(answers, context)))
        except Exception as error:
            self._timeouts += [error] if isinstance(error, CallTimeout) else []
            self.batch_error = error if len(part) == len(self._answers) > 1 else self.batch_error
            return [error] * len(part)
        self._has_returned = True
        self._keep_logs(part, context)
        return _validate_scores(self._name, result, answers)

    def _keep_logs(self, part: list[int], context: Context) -> None:
        for name, numbers in context.metrics.items():
            self.context.metrics.setdefault(name, []).extend(numbers)
        for name, values in context.columns.items():
            if len(part) == len(self._answers):
                self.context.columns[name] = values
                continue
            column = self.context.columns.setdefault(name, [None] * len(self._answers))
            if (len(values), len(column)) == (len(part), len(self._answers)):
                for index, value in zip(part, values, strict=True):
                    column[index] = value


def listed(result: Any) -> Any:
    """A list, if `result` has items. A generator runs the user's code only now."""
    has_items = isinstance(result, Iterable) and not isinstance(result, str | Mapping)
    return list(result) if has_items and getattr(result, "ndim", None) != 0 else result


def _validate_scores(name: str, values: Any, answers: Sequence[Answer]) -> list[Outcome]:
    if not isinstance(values, list) or len(values) != len(answers):
        got = f"{len(values)} values" if isinstance(values, list) else f"{values!r:.60}"
        raise RowError(
            f"reward {name!r} returned {got} for {len(answers)} answers, starting at {answers[0].prompt.place}. "
            "It must return a list with one number, or None, for each completion."
        )
    return [_validate_score(name, value, answer) for value, answer in zip(values, answers, strict=True)]


def _validate_score(name: str, value: Any, answer: Answer) -> Outcome:
    if isinstance(value, Exception):
        return value
    try:
        if not isinstance(value, str) and not math.isinf(number := math.nan if value is None else float(value)):
            return number
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise RowError(f"reward {name!r} gave {value!r:.60} for {answer.prompt.place}, not a finite number or None")
