"""The built-in reward `reasoning-gym`."""

import base64
import json
import pickle
from collections.abc import Sequence

from grouptune.core.episodes import Answer, Row
from grouptune.core.errors import InputError
from grouptune.rewards.final_answer import final_answer
from grouptune.rewards.protocol import Context, Reward, Setup, built_in
from grouptune.usercode.timed_process import TimedProcess

COLUMNS = ("question", "answer", "metadata", "task", "options")


class GymReward(Reward):
    """What the checker of the row's task gives the final answer, from 0 to 1. With `exact`, less than 1 counts as 0."""

    def __init__(self, name: str, tag: str, exact: bool, seconds: float) -> None:
        self._name, self._tag, self._exact = name, tag, exact
        self._process = TimedProcess("grouptune.rewards.builtin.gym_worker", "runs reasoning-gym's checkers", seconds)

    def __call__(self, answers: Sequence[Answer], context: Context) -> list[float | Exception]:
        questions = [_question(answer.prompt.row, final_answer(answer, self._tag).strip()) for answer in answers]
        scores = {question: self._score(question) for question in dict.fromkeys(questions)}
        context.metrics[f"rewards/{self._name}/timeouts"] = [sum(scores[question] is None for question in questions)]
        return [scores[question] or 0.0 for question in questions]

    def _score(self, question: str) -> float | Exception | None:
        """None if the checker ran out of time."""
        if (reply := self._process.ask(question)) is None:
            return None
        score, error = json.loads(reply)
        if error:
            return RuntimeError(f"the task's checker raised {error}")
        return float(score >= 1) if self._exact else score


def _question(row: Row, answer: str) -> str:
    # The metadata holds tuples and keys that JSON would change.
    return base64.b64encode(pickle.dumps(({column: row[column] for column in COLUMNS}, answer))).decode()


@built_in("reasoning-gym", "tag", "exact", "timeout")
def _reasoning_gym(setup: Setup) -> Reward:
    if any(column not in next(iter(table)) for table in setup.tables for column in COLUMNS):
        raise InputError('the reward "reasoning-gym" needs the rows of a task, as from "reasoning-gym:chain_sum"')
    return GymReward(setup.name, setup.settings.tag, setup.settings.exact, setup.settings.timeout)
