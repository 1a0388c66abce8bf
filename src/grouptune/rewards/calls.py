"""Call one reward on a batch, retry the answers that it fails on, and tell those failures from an outage."""

import math
import random
import time
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from grouptune.core import interrupts
from grouptune.core.episodes import Answer
from grouptune.core.errors import RowError
from grouptune.rewards.protocol import Context, Reward
from grouptune.usercode.calling import contained
from grouptune.usercode.outages import OutageWatch
from grouptune.usercode.threads import map_concurrently

QUICK_RETRIES = 3  # later ones wait for 1, 2, 4, ... seconds
LONGEST_PAUSE = 30.0
SUSPICIOUS_FAILURES = 8  # calls in a row, after which the reward may be down

Outcome = float | Exception  # NaN where the reward does not apply


class RewardCaller:
    """Calls one reward on batch after batch, with retries, and waits for it when it is down.

    A failure counts against an answer only if the reward still works on answers that it has scored before. If it does
    not, the reward is down.
    """

    def __init__(self, name: str, reward: Reward, has_worked: bool) -> None:
        self._name, self._reward = name, reward
        self._watch = OutageWatch(f"Reward {name!r}", "answer", reward.max_outage, has_worked)
        self._known_good: list[Answer] = []  # a group, or a single answer, that the reward has scored
        self._has_returned = False  # whether any call of this batch has succeeded
        self._failures_in_a_row = 0
        self._giving_up: Exception | None = None  # if set, the round's remaining calls are skipped with this error

    def score(self, answers: Sequence[Answer], trainer_state: Any) -> tuple[list[Outcome], Context]:
        """Return the reward's outcome for each answer, and what it logged. Raise Outage if it stays down."""
        keys = [self._reward.call_key(answer) for answer in answers] if self._reward.per_answer else range(len(answers))
        firsts: dict[Hashable, int] = {}
        sources = [firsts.setdefault(key, index) for index, key in enumerate(keys)]
        context, outcomes, waiting = Context(trainer_state), dict[int, Outcome](), list(firsts.values())
        self._has_returned = False
        while waiting := self._call_with_retries(answers, waiting, context, outcomes):
            error = outcomes[waiting[0]]
            assert isinstance(error, Exception)
            if self._wait_while_down(trainer_state):
                continue
            self._watch.warn_once(
                f"Reward {self._name!r} raised on an answer to {answers[waiting[0]].prompt.place}. Such answers are "
                f"counted in rewards/{self._name}/errors, and scored as rewards.on_failure says. The first traceback:",
                error,
                key="raised",
            )
            self._watch.has_worked |= self._has_returned
            if any(map(_is_number, outcomes.values())) or self._watch.accepts_lost_batch(error):
                break
        if not waiting or any(map(_is_number, outcomes.values())):
            self._watch.worked()
        for values in context.columns.values():
            values[:] = [values[source] for source in sources] if len(values) == len(sources) else values
        context.metrics.update({f"rewards/{self._name}/{name}": [sum(own)] for name, own in context.counts.items()})
        return [outcomes[source] for source in sources], context

    def _call_with_retries(
        self, answers: Sequence[Answer], waiting: list[int], context: Context, outcomes: dict[int, Outcome]
    ) -> list[int]:
        """Fill in the outcomes of the answers at the indices `waiting`, and return the indices that still fail."""
        first_error = None
        for attempt in range(self._reward.retries + 1):
            if attempt > QUICK_RETRIES:
                time.sleep(min(LONGEST_PAUSE, 2 ** (attempt - QUICK_RETRIES - 1)))
            parts, self._failures_in_a_row, self._giving_up = self._split(answers, waiting, attempt), 0, None
            if attempt:  # so that the same few answers that hang do not end every round
                random.Random(attempt).shuffle(parts)
            results = map_concurrently(partial(self._call_part, answers, context), parts, self._reward.concurrency)
            for part, result in zip(parts, results, strict=True):
                outcomes.update(zip(part, result, strict=True))
            waiting = [index for index in waiting if isinstance(outcomes[index], Exception)]
            if not attempt and len(parts) == 1 < len(waiting) == len(answers):
                first_error = outcomes[0]
            if not waiting or (self._giving_up and (self._known_good or attempt > 1)):
                break
        if isinstance(first_error, Exception) and not waiting:
            self._watch.warn_once(
                f"Reward {self._name!r} raised on a batch, and worked when called on its parts. If it is your function "
                "and scores each answer by itself, per_answer = true repeats only the call that failed.",
                first_error,
            )
        return waiting

    def _split(self, answers: Sequence[Answer], indices: list[int], attempt: int) -> list[list[int]]:
        """Split answers into calls: first all at once, then by group, which a reward may compare, and then singly."""
        groups = [list(group) for _, group in groupby(indices, key=lambda index: id(answers[index].prompt))]
        if self._reward.per_answer or attempt > 1 or (attempt and len(groups[0]) == len(answers)):
            return [[index] for index in indices]
        return groups if attempt else [indices]

    def _call_part(self, answers: Sequence[Answer], context: Context, part: list[int]) -> list[Outcome]:
        """Call the reward on the answers at the indices `part`, unless so many calls have failed that it seems down."""
        if self._giving_up:
            return [self._giving_up] * len(part)
        asked, logged = [answers[index] for index in part], Context(context.trainer_state)
        outcomes = self._call(asked, logged)
        _merge_logs(logged, part, context, len(answers))
        if not (error := _error_if_unscored(outcomes)):
            self._failures_in_a_row, self._has_returned = 0, True
            self._known_good = _first_scored_group(asked, outcomes) or self._known_good
            return outcomes
        self._failures_in_a_row += 1
        if self._failures_in_a_row == SUSPICIOUS_FAILURES:
            if self._known_good:
                self._giving_up = self._probe(context.trainer_state)
            elif not self._has_returned and isinstance(error, TimeoutError | ConnectionError):
                self._giving_up = error
            self._failures_in_a_row = 0
        return outcomes

    def _call(self, answers: Sequence[Answer], context: Context) -> list[Outcome]:
        interrupts.check()
        try:
            result = contained(lambda: as_list(self._reward(answers, context)))
        except Exception as error:
            context.metrics.clear()  # the retry logs them again
            context.columns.clear()
            return [error] * len(answers)
        if not isinstance(result, list) or len(result) != len(answers):
            got = f"{len(result)} values" if isinstance(result, list) else f"{result!r:.60}"
            raise RowError(
                f"reward {self._name!r} returned {got} for {len(answers)} answers, starting at "
                f"{answers[0].prompt.place}. It must return a list with one number, or None, for each completion."
            )
        return [_as_outcome(self._name, value, answer) for value, answer in zip(result, answers, strict=True)]

    def _probe(self, trainer_state: Any) -> Exception | None:
        """Call the reward on answers that it has scored before, and return the error if it now fails on them."""
        if not self._known_good:
            return None
        return _error_if_unscored(self._call(self._known_good, Context(trainer_state, is_probe=True)))

    def _wait_while_down(self, trainer_state: Any) -> bool:
        """Wait until the reward works on answers that it has scored before, and return whether it had been down."""
        error = first_error = (self._known_good and self._giving_up) or self._probe(trainer_state)
        while error:
            time.sleep(self._watch.next_pause(error))
            error = self._probe(trainer_state)
        return first_error is not None


def as_list(result: Any) -> Any:
    """Convert a reward's array, tuple or generator of scores to a list. Return anything else as it is."""
    has_items = isinstance(result, Iterable) and not isinstance(result, str | Mapping)
    return list(result) if has_items and getattr(result, "ndim", None) != 0 else result


def _as_outcome(name: str, value: Any, answer: Answer) -> Outcome:
    if isinstance(value, Exception):
        return value
    try:
        if not isinstance(value, str) and not math.isinf(number := math.nan if value is None else float(value)):
            return number
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise RowError(f"reward {name!r} gave {value!r:.60} for {answer.prompt.place}, not a finite number or None")


def _is_number(outcome: Outcome) -> bool:
    return not isinstance(outcome, Exception) and not math.isnan(outcome)


def _error_if_unscored(outcomes: Sequence[Outcome]) -> Exception | None:
    """Return the first error among `outcomes` if none of them is a number, and otherwise None."""
    errors = (outcome for outcome in outcomes if isinstance(outcome, Exception))
    return None if any(map(_is_number, outcomes)) else next(errors, None)


def _first_scored_group(answers: Sequence[Answer], outcomes: Sequence[Outcome]) -> list[Answer]:
    """Return the first fully scored group, for probing the reward later. Skip those with a live environment."""
    for _, members in groupby(zip(answers, outcomes, strict=True), key=lambda pair: id(pair[0].prompt)):
        group, scores = zip(*members, strict=True)
        if all(map(_is_number, scores)) and getattr(group[0].conversation, "environment", None) is None:
            return list(group)
    return []


def _merge_logs(logged: Context, part: list[int], whole: Context, batch_size: int) -> None:
    """Add what one call logged, for the answers at the indices `part`, to the logs of the whole batch."""
    for source, target in ((logged.metrics, whole.metrics), (logged.counts, whole.counts)):
        for name, numbers in source.items():
            target.setdefault(name, []).extend(numbers)
    for name, values in logged.columns.items():
        if len(part) == batch_size:
            whole.columns[name] = values
            continue
        column = whole.columns.setdefault(name, [None] * batch_size)
        if (len(values), len(column)) == (len(part), batch_size):
            for index, value in zip(part, values, strict=True):
                column[index] = value
